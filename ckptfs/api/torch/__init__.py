"""Saving and restoring torch's modules and optimizers, on one rank or many."""
