"""The FUSE daemon: mounting, and answering the kernel's requests from the filesystem in vfs/."""
