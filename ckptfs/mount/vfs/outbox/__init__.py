"""Written bytes on their way to the store: drafts in the spool, the journal, and the queue of changes."""
