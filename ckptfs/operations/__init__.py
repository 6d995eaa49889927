"""What commands and the API do to steps and files: prune, pin and restore them, and below, inspect and copy them."""
