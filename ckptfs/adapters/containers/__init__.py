"""Containers that several formats are built on: zip, pickle, protocol buffers and HDF5."""
