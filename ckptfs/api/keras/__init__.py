"""Saving and restoring Keras 3 models and optimizers."""
