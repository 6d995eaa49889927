"""A filesystem over an object store that understands ML checkpoints."""
