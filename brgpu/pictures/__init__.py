"""Grids of hits, drawn boxes and plots."""
