"""The POSIX filesystem behind a mount: inodes, names and open files. It runs without a kernel.

`Filesystem` puts the parts together. No part uses one in a row above its own.

    Namespace, NameChanges, Handles  the requests: looking up names, changing names, and file I/O
    Flusher, Resolver                drafts become queued changes; inodes are matched with the current tree
    EditedFiles, OpenFiles           the draft and the handles of each inode
    InodeTable, outbox/              the inodes; the queue of changes, and the thread that commits it

Locks are taken in this order, and any may be skipped:

1. `EditedFile.saving` allows one save of a file at a time. It alone is held while waiting for the store.
2. `InodeTable.lock` guards the inodes, and which draft and handles each has. The publisher never takes it.
3. The lock of `ChangeQueue` guards the pending changes and the tree that includes them.
4. `Draft.changed` guards one file's unsaved bytes.
5. The locks inside `Journal`, `SpoolFile`, `Spool`, `Losses` and the store, whose holders take none of the above.

The tree can change under a thread that holds the inode lock, since commits arrive without it.

Requests are first tried on the event loop. system/waiting.py has the rule that this puts on them.
"""
