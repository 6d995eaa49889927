"""Dynamic embedding tables, and the file that stores only their changed rows."""
