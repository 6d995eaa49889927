"""Where objects are kept: one interface, a directory, and S3."""
