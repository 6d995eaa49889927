"""Pointer files: the small files beside a run's steps in which a trainer names the step to resume from."""

import posixpath
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

MAX_BYTES = 1 << 20  # TensorFlow's lists every save that is kept

_ITERATION = re.compile(r"(?:iter_|global_step_?)([0-9]{1,30})")  # Megatron's and verl's directories
_TENSORFLOW_PATH = re.compile(r'^\s*model_checkpoint_path:\s*"((?:[^"\\\n]|\\.)*)"', re.MULTILINE)


@dataclass(frozen=True)
class Pointer:
    """One kind of pointer file. A step's `names` are those of its files or directories beside the pointer."""

    name: str
    # What the pointer calls the step that has this entry, or None if it cannot name such an entry.
    _tag: Callable[[str], str | None]

    def tag(self, names: Collection[str]) -> str | None:
        return next(filter(None, map(self._tag, names)), None)

    def named(self, text: bytes) -> str:
        """The tag in a pointer's text, without the directories that some trainers write before it."""
        tag = text.decode("utf-8-sig", "surrogateescape").strip()
        if self is TENSORFLOW:
            found = _TENSORFLOW_PATH.search(tag)
            tag = _unquoted(found[1]) if found else ""
        if self is MEGATRON and tag.isascii() and tag.isdigit():
            return tag.lstrip("0") or "0"
        return posixpath.basename(tag.rstrip("/"))

    def names_step(self, text: bytes, names: Collection[str]) -> bool:
        return self.named(text) in map(self._tag, names)

    def text(self, names: Collection[str], before: bytes = b"") -> bytes | None:
        """The text that names a step, or None if this kind cannot. Put first in `names` the one to prefer.

        `before` is the text that it replaces. mmengine's loader opens the path as written, so its directory is kept.
        """
        if (tag := self.tag(names)) is None:
            return None
        raw = tag.encode(errors="surrogateescape")
        if self is TENSORFLOW:
            return b'model_checkpoint_path: "%s"\nall_model_checkpoint_paths: "%s"\n' % ((_quoted(raw),) * 2)
        return posixpath.join(posixpath.dirname(before.strip()), raw) if self is LAST_CHECKPOINT else raw


def _iteration(name: str) -> str | None:
    found = _ITERATION.fullmatch(name)
    return str(int(found[1])) if found else name if name == "release" else None


DEEPSPEED = Pointer("latest", lambda name: name)
MEGATRON = Pointer("latest_checkpointed_iteration.txt", _iteration)  # also verl's
TENSORFLOW = Pointer("checkpoint", lambda name: name.removesuffix(".index") if name.endswith(".index") else None)
LAST_CHECKPOINT = Pointer("last_checkpoint", lambda name: name if name.endswith((".pth", ".pt")) else None)  # mmengine
BY_NAME = {pointer.name: pointer for pointer in (DEEPSPEED, MEGATRON, TENSORFLOW, LAST_CHECKPOINT)}


def _quoted(raw: bytes) -> bytes:
    """As protobuf's text format writes a string."""
    return re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % found[0][0], raw)


def _unquoted(text: str) -> str:
    def byte(found: re.Match[bytes]) -> bytes:
        return bytes([int(found[1], 8) & 255]) if found[1] else {b"n": b"\n", b"t": b"\t"}.get(found[2], found[2])

    return re.sub(rb"\\(?:([0-7]{1,3})|(.))", byte, text.encode(errors="surrogateescape")).decode(
        errors="surrogateescape"
    )
