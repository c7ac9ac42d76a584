"""From image tensors to local features."""
