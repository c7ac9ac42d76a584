"""Whole answers."""

from brgpu.retrieval.api.searching import IndexSearching


class IndexMining(IndexSearching):
    """The part of `Index` that answers for the whole collection."""
