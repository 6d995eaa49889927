"""Copying checkpoints into a store, out of it, and into another format."""
