"""Sums of a population's density over weighted samples: the events' and the injections'."""
