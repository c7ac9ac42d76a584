"""On-the-fly category retrieval (VISOR)."""
