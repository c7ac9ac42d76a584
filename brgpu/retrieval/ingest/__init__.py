"""Bringing an index up to date with the files of a collection."""
