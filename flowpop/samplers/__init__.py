"""Samplers. Each takes a `base.Problem` on the unit cube and returns `base.Draws`."""
