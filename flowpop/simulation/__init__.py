"""Mock observing runs, for which the inference is exactly calibrated."""
