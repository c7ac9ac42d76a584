"""Training the neural ranker."""
