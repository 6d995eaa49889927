"""The POSIX filesystem behind a mount: inodes, names and open files. It runs without a kernel."""
