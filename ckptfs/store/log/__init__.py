"""The commit log and what it adds up to: the tree, its history, the chunk index and the store's settings."""
