"""Memory settings for a process that moves chunks."""

import ctypes
import gc
import mmap

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8
_LARGEST_IN_HEAP = 16 << 20
_HUGE_HEAP = 192 << 20
_LARGEST_LEARNED = 31 << 20  # glibc learns from blocks under 32 MiB


def warm_allocator() -> None:
    """Make glibc reuse chunk-sized blocks, without changing the settings of a user's process.

    glibc keeps freed memory up to twice the largest block that it has seen freed, and faults the rest in again.
    """
    bytes(_LARGEST_LEARNED)  # its pages are never touched


def tune_allocator() -> None:
    """Tune malloc and the garbage collector for a process of our own. Call it before any thread starts.

    Left alone, glibc hands each chunk's memory back to the kernel and faults it in again, and keeps a heap per thread.
    """
    gc.set_threshold(20_000, 20, 100)  # a large index is many objects and no cycles
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "gnu_get_libc_version"):
        return
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_IN_HEAP)
    libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
    libc.mallopt(_M_ARENA_MAX, 1)
    _reserve_huge_heap(libc)


def _reserve_huge_heap(libc: ctypes.CDLL) -> None:
    """Grow the heap and ask for huge pages in it, since faults of small pages take a third of a first load.

    The room costs no memory until it is used.
    """
    libc.sbrk.restype = libc.malloc.restype = ctypes.c_void_p
    libc.mallopt(_M_TOP_PAD, _HUGE_HEAP)
    start = libc.sbrk(0) // mmap.PAGESIZE * mmap.PAGESIZE
    libc.free(ctypes.c_void_p(libc.malloc(_LARGEST_IN_HEAP - mmap.PAGESIZE)))  # the heap grows, by the pad too
    libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(libc.sbrk(0) - start), mmap.MADV_HUGEPAGE)
