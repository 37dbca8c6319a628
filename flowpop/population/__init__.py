"""Mass, spin and redshift models, and their priors."""
