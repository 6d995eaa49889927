"""Files' bytes as chunks: their encoding, the cache, uploads, downloads and read-ahead."""
