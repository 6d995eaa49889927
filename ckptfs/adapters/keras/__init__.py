"""Keras' files, and other HDF5 files, since only their contents tell the two apart."""
