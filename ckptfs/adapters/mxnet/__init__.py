"""MXNet's parameter files."""
