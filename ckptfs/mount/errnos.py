"""The one table from exceptions to the errno that a program sees."""

import errno

from ckptfs.errors import CkptfsError, NotFound

_TABLE: tuple[tuple[type[Exception], int], ...] = ((NotFound, errno.ENOENT), (CkptfsError, errno.EIO))


def errno_of(error: Exception) -> int | None:
    """The errno for an exception, or None if only a fault in ckptfs raises it."""
    if isinstance(error, OSError):
        # After ENOSYS the kernel never sends that request again, and reports success for each later close.
        return errno.EIO if error.errno == errno.ENOSYS else error.errno
    return next((code for kind, code in _TABLE if isinstance(error, kind)), None)
