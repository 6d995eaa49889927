"""The HDF5 container, read and written without libhdf5 and knowing nothing of Keras."""
