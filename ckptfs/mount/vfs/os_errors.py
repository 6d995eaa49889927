"""The error with which the filesystem refuses what a disk would refuse."""

import os


def os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))
