"""The neural ranker: one search for all classes, on DINOv2's tokens (Branch&Rank section 7)."""
