"""Memory settings for a process that moves chunks all day."""

import ctypes
import gc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune_allocator() -> None:
    """Call before any thread starts.

    Left alone, glibc hands each chunk's memory back to the kernel and faults it in again, and keeps a heap a thread.
    """
    gc.set_threshold(20_000, 20, 100)  # a large index is many objects and no cycles
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        mallopt(_M_ARENA_MAX, 1)
