"""runs/ and models/ as plain Python objects: the whole filesystem, without a kernel."""
