"""python read_store.py STORE DEST: copies every file of a ckptfs store (a directory) into DEST, without ckptfs.

It follows docs/format.md and shares no code with ckptfs, on purpose. It needs: pip install blake3 blosc msgspec numpy
zstandard
"""

import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import blosc
import msgspec
import numpy as np
import zstandard
from blake3 import blake3

Tree = dict[bytes, Any]  # by name: a Tree, a File or a Symlink
Copies = dict[bytes, list[tuple[Path, int, int, bytes]]]  # by digest: pack, offset, length, base


class Unreadable(Exception):
    pass


def unpack(frame: bytes) -> Any:
    return msgspec.msgpack.decode(zstandard.decompress(frame))


def commits(store: Path) -> Iterator[Any]:
    """In order, without those that a repair went without."""
    sealed = {int(path.name): path.read_bytes() for path in store.glob("log/" + "[0-9]" * 12)}
    sound = {number: unpack(data[32:]) for number, data in sealed.items() if blake3(data[32:]).digest() == data[:32]}
    skipped = {number for commit in sound.values() if "repair" in commit for number in commit["repair"][1]}
    for number in range(1, max(sealed, default=0) + 1):
        if number not in skipped:
            if number not in sound:
                raise Unreadable(f"commit {number} is damaged or missing")
            yield from (sound[number], *sound[number].get("parts", ()))


def replay(store: Path) -> tuple[Tree, Copies]:
    if json.loads((store / "format.json").read_bytes())["version"] > 2:
        raise Unreadable("this script reads formats 1 and 2 only")
    root: Tree = {}
    copies: Copies = defaultdict(list)
    for commit in commits(store):
        for name, chunks in commit.get("packs", ()):
            offset = 0
            for digest, length, base in chunks:
                copies[digest].append((store / "packs" / name, offset, length, base))
                offset += length
        for edit in commit.get("edits", ()):
            apply(root, *edit)
    return root, copies


def apply(root: Tree, kind: str, path: bytes, at_ns: int, *rest: Any) -> None:
    *parents, name = path.split(b"/")
    folder: Any = root
    for parent in parents:
        folder = folder.get(parent) if isinstance(folder, dict) else None
    old = folder.get(name) if isinstance(folder, dict) else None
    if kind == "put" or (kind == "mkdir" and old is None):
        place(root, path, rest[0] if kind == "put" else {})
    elif kind == "remove" and old is not None:
        del folder[name]
    elif kind == "move" and old is not None and not (rest[0] + b"/").startswith(path + b"/"):
        place(root, rest[0], folder.pop(name))
    elif kind == "set" and isinstance(old, list) and old[0] == 0:
        old[2:4] = [was if new is None else new for was, new in zip(old[2:4], rest, strict=False)]


def place(folder: Tree, path: bytes, entry: Any) -> None:
    *parents, name = path.split(b"/")
    for parent in parents:
        if not isinstance(folder.get(parent), dict):
            folder[parent] = {}
        folder = folder[parent]
    folder[name] = entry


def chunk(copies: Copies, digest: bytes, whole: bool = False) -> bytes:
    for pack, offset, length, base in copies.get(digest, ()):
        if whole and base:
            continue
        try:
            with open(pack, "rb") as file:
                frame = os.pread(file.fileno(), length, offset)
            data = blosc.decompress(frame)
            if base:
                width = frame[3]
                zigzag, earlier = (
                    np.frombuffer(it, f"<u{width}", len(data) // width) for it in (data, chunk(copies, base, True))
                )
                data = (earlier + ((zigzag >> 1) ^ -(zigzag & 1))).tobytes() + data[zigzag.nbytes :]
        except (OSError, ValueError, Unreadable, blosc.blosc_extension.error):  # another copy may be sound
            continue
        if blake3(data).digest() == digest:
            return data
    raise Unreadable(f"chunk {digest.hex()} is damaged or missing")


def bytes_of(copies: Copies, pieces: list[Any]) -> Iterator[bytes]:
    return (chunk(copies, digest) if digest else literal or bytes(size) for size, digest, literal in pieces)


def write(copies: Copies, tree: Tree, folder: Path) -> Iterator[str]:
    """Yields what went wrong. No file is left with wrong bytes."""
    folder.mkdir()
    for name, entry in tree.items():
        path = folder / os.fsdecode(name)
        if name in (b"", b".", b".."):
            yield f"{folder}: {name!r} is no name for a file"
        elif isinstance(entry, dict):
            yield from write(copies, entry, path)
        elif entry[0] == 1:
            path.symlink_to(os.fsdecode(entry[1]))
        else:
            (_, _, _, _, pieces, indirect, *_), mode, mtime_ns = entry[1:4]
            try:
                with open(path, "xb") as file:
                    file.writelines(
                        bytes_of(copies, unpack(b"".join(bytes_of(copies, pieces))) if indirect else pieces)
                    )
                path.chmod(mode & 0o777)
                os.utime(path, ns=(mtime_ns, mtime_ns))
            except Unreadable as error:
                path.unlink()
                yield f"{str(path)!r}: {error}"


def main() -> str | None:
    if len(sys.argv) != 3:
        return __doc__
    try:
        tree, copies = replay(Path(sys.argv[1].rstrip("/").removesuffix(".ckptfs"), ".ckptfs"))
        return "\n".join(write(copies, tree, Path(sys.argv[2]))) or None
    except (OSError, Unreadable) as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main())
