"""Detection by best-first search over sets of boxes (Branch&Rank)."""
