"""Neural emulators of VT(λ) and p_det(θ), and their checkpoints."""
