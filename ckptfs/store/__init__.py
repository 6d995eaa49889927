"""Files as verified chunks in packs, and the commit log that names them. Knows no checkpoint format."""
