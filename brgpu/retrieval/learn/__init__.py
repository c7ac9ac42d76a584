"""From words, examples and marks to a concept."""
