"""Files into commits: cutting them into chunks, finding delta bases, settling conflicts, and building transactions."""
