"""Integrals of a population against weighted samples: exact, on a grid, or from tables."""
