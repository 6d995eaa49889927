"""FUSE calls, passed on to the tree."""
