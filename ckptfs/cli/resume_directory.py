"""A stand-in for `resume/` of models/, for steps that are ordinary files on this machine."""

import os
from collections.abc import Mapping
from contextlib import suppress

from blake3 import blake3

from ckptfs.errors import UsageError
from ckptfs.system import durable


def make(cache: str, step: str, pointer_files: Mapping[str, bytes]) -> str:
    """Return a directory in the cache that holds these pointer files and a link to the directory `step`.

    Each step has its own, so jobs and ranks that make one at the same time agree on all that is in it.
    """
    step = os.path.abspath(step)
    directory = os.path.join(cache, "resume", blake3(os.fsencode(step)).hexdigest(16))
    try:
        durable.make_directories(directory)
        with suppress(FileExistsError):
            os.symlink(step, os.path.join(directory, os.path.basename(step)))
        for name, text in pointer_files.items():
            with durable.whole_file(os.path.join(directory, name)) as file:
                file.write(text)
    except OSError as error:
        raise UsageError(f"cannot write to {directory}: {error.strerror}; choose another --cache-dir") from error
    return directory
