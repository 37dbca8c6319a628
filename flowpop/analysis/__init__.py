"""Running an analysis: the package that connects data, models, likelihoods and samplers."""
