"""What the commands that keep running share: signals, logs, metrics and systemd's notices."""
