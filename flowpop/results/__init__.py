"""The result of an analysis: its file, its answers, its plots, its report and its exports.

A `Result` is built up in four steps, each a class that adds to the one before:

- `posterior.Posterior` holds weighted draws and rate curves. Another code's posterior is one too.
- `questions.ModelPosterior` knows its model and its priors, so it can answer questions.
- `contents.ResultContents` holds the rest of what a run found, such as its events and ln Z.
- `result.Result` is saved, loaded and exported.

The population is integrated by `population.point_sums`, as a sum over weighted points.
`integration` chooses the points that fill a region, and `curves` those along a mass. `background`
weights a region's points by their waves, and `detections` uses the likelihood's sum.
The whole rate at a redshift is the model's own, from `population.rates`.
"""
