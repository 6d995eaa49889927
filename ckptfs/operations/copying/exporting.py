"""Copying files out of a store with no mount: to a local directory, or to S3 as one object each."""

import functools
import os
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ckptfs.adapters.sources import read_exactly
from ckptfs.errors import UsageError
from ckptfs.operations.copying.selection import select
from ckptfs.operations.copying.tree_writer import Items, OutputFile, check_names, write_tree
from ckptfs.operations.view import View
from ckptfs.store.backends.interface import BUCKET_NAME, ROOT
from ckptfs.store.log.entries import Path
from ckptfs.system import durable
from ckptfs.system.paths import is_inside, is_local

_THREADS = 8

_Advance = Callable[[int], None]


@dataclass(frozen=True)
class Exported:
    files: int
    size: int
    left_out: list[Path]  # paths of the mount: links that lead to no file


def export(
    view: View,
    path: Path,
    dest: str,
    *,
    endpoint: str | None = None,
    overwrite: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Exported:
    """Copy `path` to `dest`. A single file goes inside `dest` if that is a directory or ends in a slash."""
    remote = not is_local(dest)
    selection = select(view, path, keep_links=not remote)
    items = selection.items
    check_names(items)
    sizes = [item.size for item in items.values() if isinstance(item, OutputFile)]
    done, total, lock = 0, sum(sizes), threading.Lock()

    def advance(count: int) -> None:
        nonlocal done
        with lock:
            done += count
            progress(done, total)

    is_folder = dest.endswith("/") or (dest.count("/") == 2 if remote else os.path.isdir(dest))
    if isinstance(items[()], OutputFile) and is_folder:
        dest = os.path.join(dest, path[-1])
    if remote:
        _to_bucket(
            items, dest, endpoint or view.store.backend.endpoint, view.store.backend.deadline, overwrite, advance
        )
    else:
        _to_disk(items, dest, view.store.backend.url, overwrite, advance)
    return Exported(len(sizes), total, sorted((*path, *below) for below in selection.left_out))


def _to_disk(items: Items, dest: str, store: str, overwrite: bool, advance: _Advance) -> None:
    parent, name = os.path.split(dest.rstrip("/"))
    parent, own = os.path.realpath(parent), os.path.join(store, ROOT)
    inner = (path[: path.index(ROOT[:-1]) + 1] for path in items if ROOT[:-1] in path)
    if any(is_inside(os.path.join(os.getcwd(), dest, *path), own) for path in {(), *inner}):
        raise UsageError(f"the copy would reach into {own}, where the store keeps its own objects")
    try:
        if os.path.isdir(dest) and not isinstance(items[()], OutputFile):
            # A directory that was there, such as the home directory, keeps its own mode.
            return write_tree(dest, {path: item for path, item in items.items() if path}, overwrite, advance)
        durable.make_directories(parent)
        if isinstance(items[()], OutputFile):
            return write_tree(parent, {(name,): items[()]}, overwrite, advance)
    except FileExistsError as error:
        cure = "move it away" if overwrite or error.filename == parent else "add --force to overwrite it"
        raise UsageError(f"{error.filename!r} exists: {cure}") from None
    if os.path.lexists(os.path.join(parent, name)):
        raise UsageError(f"{dest!r} exists and is no directory: move it away, or choose another DEST")
    temporary = os.path.join(parent, durable.temporary_name())
    try:
        os.mkdir(temporary)
        write_tree(temporary, items, advance=advance)
        durable.rename(temporary, os.path.join(parent, name))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(error.filename).replace(temporary, dest, 1)) from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _to_bucket(items: Items, dest: str, endpoint: str, deadline: float, overwrite: bool, advance: _Advance) -> None:
    from ckptfs.store.backends.s3_export import PART_SIZE, ExportedObjects, check_key

    bucket, *prefix = dest.removeprefix("s3://").split("/")
    if not BUCKET_NAME.fullmatch(bucket):
        raise UsageError("DEST in S3 must look like s3://bucket or s3://bucket/prefix")
    files = {
        "/".join((*filter(None, prefix), *path)): item for path, item in items.items() if isinstance(item, OutputFile)
    }
    for key in files:
        check_key(key)
    objects = ExportedObjects(bucket, endpoint, deadline, overwrite)

    def write(key: str) -> None:
        objects.write(key, files[key].size, functools.partial(read_exactly, files[key].open()), advance)

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(objects.require_free, files))
        list(pool.map(write, [key for key, file in files.items() if file.size <= PART_SIZE]))
    for key in [key for key, file in files.items() if file.size > PART_SIZE]:
        write(key)
