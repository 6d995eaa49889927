"""Rewinding, forking and removing: changes to which steps a model has. Each is one commit, and moves no data."""
