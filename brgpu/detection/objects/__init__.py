"""Likely objects of any class, each with a box and a vector in the space of words."""
