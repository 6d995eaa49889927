"""runs/ as the fsspec filesystem ckptfs://."""
