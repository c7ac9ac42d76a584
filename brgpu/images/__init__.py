"""From files to upright RGB tensors."""
