"""Written bytes on their way to the store: the journal, the queue of changes, and the thread that commits it."""
