"""Training the SVM rankers."""
