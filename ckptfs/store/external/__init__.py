"""The objects that other tools wrote into a bucket: listing them, reading them, and showing them in runs/."""
