"""From the store to the local directory: which steps to fetch, and putting each in place at once."""
