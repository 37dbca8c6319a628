"""The front door: the only place that wires data, models, evaluators and samplers together."""
