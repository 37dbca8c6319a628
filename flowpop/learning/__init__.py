"""Training and storing neural networks: the emulators and the p_astro flows all use this."""
