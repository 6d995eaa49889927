"""How commands print: tables, JSON, sizes, times, progress and plots."""
