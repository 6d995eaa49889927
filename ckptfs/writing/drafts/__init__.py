"""Files that are still being written: their bytes on the local disk, and sending those before the file is closed."""
