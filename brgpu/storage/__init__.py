"""Atomic writes, versioned files, and caches keyed by content."""
