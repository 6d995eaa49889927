"""Checkpoint formats: bytes to tensor layouts and back. No I/O policy and no framework import."""
