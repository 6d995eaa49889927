"""Every error that ckptfs reports to a user: one line with the cause and, where there is one, the cure."""


class CkptfsError(Exception):
    """The base of all errors. The command line prints the message and exits with `exit_code`."""

    exit_code = 1


class UsageError(CkptfsError):
    """The request cannot work as it was given."""

    exit_code = 2


class NotFound(CkptfsError):
    """No such model, step, tensor or path."""

    exit_code = 3


class StoreError(CkptfsError):
    """The store did not do what was asked. It may later, so unpublished work is kept."""

    exit_code = 4


class Unavailable(StoreError):
    """The store gave no usable answer before the deadline."""


class Refused(StoreError):
    """The store answered no: credentials, permissions, a missing bucket, or settings that would lose data."""


class BrokenLog(Refused):
    """The store has lost commits, so a new one might never be read. Unpublished work is kept until it is mended."""

    exit_code = 5


class Damaged(CkptfsError):
    """Stored bytes are missing or do not match their hash."""

    exit_code = 5


class FormatError(CkptfsError):
    """A file is not a checkpoint that can be read, or tensors do not fit a format."""

    exit_code = 6


class Truncated(FormatError):
    """A file starts as a checkpoint and ends too soon."""


class CannotResume(CkptfsError):
    """A model has checkpoints, or files that may be, and none that a job should resume from unasked."""

    exit_code = 8


class MountError(CkptfsError):
    """A mount could not be made, reached or removed."""

    exit_code = 7
