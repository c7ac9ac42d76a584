"""From a weight vector to ranked hits."""
