"""The certificate, and the calibration of intervals on simulated runs."""
