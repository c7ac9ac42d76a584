"""Example pictures from image search services (VISOR section 6)."""
