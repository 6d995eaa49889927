"""The pointer files of a pulled directory. A loader follows them, so they must name a step that is there."""

import os
from collections.abc import Sequence
from contextlib import suppress

from ckptfs.catalog import pointers
from ckptfs.catalog.pointers import Pointer
from ckptfs.catalog.step import Step
from ckptfs.errors import Damaged
from ckptfs.store.log.entries import Directory, File


def true_text(pointer: Pointer, folder: Directory, steps: Sequence[Step], place: str) -> bytes | None:
    """The text for a pointer in the local directory `place`, which gets `steps` out of the store's `folder`.

    It is the store's own where that names one of them. None if none can be named, or if the file is no such pointer.
    """
    steps = sorted(steps, key=lambda step: (step.number or 0, step.mtime_ns), reverse=True)
    is_needed = any(pointer.name in step.pointer_files for step in steps)
    file, stored = folder.children.get(pointer.name), b""
    if isinstance(file, File) and not file.content.format:
        with suppress(Damaged):
            stored = bytes(steps[0].reader.contents.open(file.content).read(0, pointers.MAX_BYTES))
    elif file:
        return None
    tag = pointer.named(stored)
    if not (is_needed or (tag in folder.children if pointer is pointers.DEEPSPEED else tag)):
        return None
    if pointer is pointers.LAST_CHECKPOINT and b"/" in stored:  # mmengine opens the path as it is written
        stored = os.fsencode(os.path.join(os.path.abspath(place), tag))
    if any(pointer.names_step(stored, _names(step)) for step in steps):
        return stored
    texts = (pointer.text(_names(step), stored) for step in steps if not (step.mixed and steps[1:]))
    return next(filter(None, texts), None)


def _names(step: Step) -> list[str]:
    """With the one that its loader takes first."""
    return sorted((name for name, _ in step.listing.entries), key=lambda name: name != step.own_path[-1])
