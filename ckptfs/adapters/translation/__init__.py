"""Moves weights between torch, Keras and MXNet. `translate.translate` is the way in."""
