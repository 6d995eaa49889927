"""The parts of the chunk index: its rows, the segments that hold them in the store, and reading them all."""
