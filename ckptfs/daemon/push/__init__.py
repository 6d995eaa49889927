"""From the local directory to the store: what is finished, what goes into one commit, and what is deleted."""
