"""The one way to train a network and the one way to store it."""
