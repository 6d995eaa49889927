"""Saving and restoring TensorFlow's modules and hash tables."""
