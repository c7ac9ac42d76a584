"""From scores to probabilities, and the answers that follow from those: counts and tags."""
