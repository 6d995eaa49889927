"""A module for each command, or for a few that belong together. Any click command here joins `ckptfs`."""
