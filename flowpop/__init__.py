"""Fast, certified population inference for merging black holes."""
