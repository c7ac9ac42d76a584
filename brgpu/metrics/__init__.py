"""Average precision and precision at k."""
