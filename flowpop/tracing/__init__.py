"""Running torch code at a single point, where torch's own overhead is most of the time."""
