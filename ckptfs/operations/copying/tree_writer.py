"""Writing a tree of files into a local directory: each file whole or absent, and nothing outside the directory.

Every name below the directory is opened relative to its parent and never through a symbolic link, so neither a link
that was just copied nor one that was there before can lead a write elsewhere.
"""

import errno
import functools
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ckptfs.adapters.layout import Source
from ckptfs.adapters.sources import BLOCK_BYTES, blocks
from ckptfs.errors import UsageError
from ckptfs.store.log.entries import Content, Directory, Entry, File, Path, Symlink, walk
from ckptfs.system import durable

_THREADS = 8
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY


@dataclass(frozen=True)
class OutputFile:
    """A file to write."""

    size: int
    mode: int
    mtime_ns: int
    open: Callable[[], Source]


Item = OutputFile | Symlink | Directory  # of a directory, only the mode and the time count
Items = Mapping[Path, Item]  # by path below the destination, which is itself ()


def items_of(entry: Entry, open_content: Callable[[Content], Source], path: Path = ()) -> dict[Path, Item]:
    """Return the items that copy `entry` and all below it to `path`."""

    def copy(file: File) -> OutputFile:
        return OutputFile(file.content.size, file.mode, file.mtime_ns, functools.partial(open_content, file.content))

    return {below: copy(each) if isinstance(each, File) else each for below, each in walk(entry, path)}


def check_names(items: Items) -> None:
    for path in items:
        if any(name in ("", ".", "..") or "/" in name or "\0" in name for name in path):
            raise UsageError(f"the store holds {'/'.join(path)!r}, which cannot be the path of a copy")


def write_tree(
    directory: str, items: Items, overwrite: bool = False, advance: Callable[[int], None] = lambda count: None
) -> None:
    """Write `items` below `directory`, which exists. Missing parents are made, and other files are left alone.

    What is in the way raises FileExistsError before anything is written. With `overwrite`, files and links give way
    to files and links; nothing ever gives way to or from a directory. `advance` is told of bytes, from any thread.
    """
    check_names(items)
    small = [path for path, item in items.items() if isinstance(item, OutputFile) and item.size <= BLOCK_BYTES]
    large = [path for path, item in items.items() if isinstance(item, OutputFile) and item.size > BLOCK_BYTES]
    links = [path for path, item in items.items() if isinstance(item, Symlink)]

    def write(path: Path) -> None:
        with _parent(directory, path, create=True) as parent:
            _place(parent, path[-1], items[path], overwrite, advance)

    for path in filter(None, items):
        with suppress(FileNotFoundError), _parent(directory, path) as parent:
            _check_free(parent, path[-1], items[path], overwrite)
    # Small files wait for round trips, so they go together. A large one is read in parallel by itself.
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(write, small))
    for path in large + links:
        write(path)
    # Children first: writing changes a directory's time, and its mode may forbid writing.
    for path in sorted(items, key=len, reverse=True):
        if isinstance(item := items[path], Directory):
            with _parent(directory, (*path, ""), create=True) as itself:
                _set_attributes(itself, item)


@contextmanager
def _parent(directory: str, path: Path, create: bool = False) -> Iterator[int]:
    """Open the directory that holds `path`, following no links. Errors in the block are given the full path."""
    fd = os.open(directory, _DIRECTORY)
    reached = path
    try:
        for depth, name in enumerate(path[:-1], 1):
            reached = path[:depth]
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=fd)
                    durable.sync_directory(".", fd)
            fd, outer = os.open(name, _DIRECTORY | os.O_NOFOLLOW, dir_fd=fd), fd
            os.close(outer)
        reached = path
        yield fd
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.path.join(directory, *reached)) from error
    finally:
        os.close(fd)


def _check_free(parent: int, name: str, item: Item, overwrite: bool) -> None:
    with suppress(FileNotFoundError):
        mode = os.lstat(name, dir_fd=parent).st_mode
        if isinstance(item, Directory):
            problem = 0 if stat.S_ISDIR(mode) else errno.ENOTDIR
        elif stat.S_ISDIR(mode):
            problem = errno.EISDIR
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            problem = 0 if overwrite else errno.EEXIST
        else:
            raise OSError(errno.EINVAL, "Not a regular file")
        if problem:
            raise OSError(problem, os.strerror(problem))


def _place(parent: int, name: str, item: Item, overwrite: bool, advance: Callable[[int], None]) -> None:
    check = functools.partial(_check_free, parent, name, item, overwrite)  # again, since the copy may take long
    if isinstance(item, Symlink):
        with durable.temporary(durable.temporary_name(), parent) as link:
            os.symlink(item.target, link, dir_fd=parent)
            os.utime(link, ns=(item.mtime_ns, item.mtime_ns), dir_fd=parent, follow_symlinks=False)
            check()
            durable.rename(link, name, parent)
    elif isinstance(item, OutputFile):
        with durable.whole_file(name, dir_fd=parent, mode=0o600, check=check) as file:
            for block in blocks(item.open()):
                file.write(block)
                advance(len(block))
            file.flush()
            _set_attributes(file.fileno(), item)


def _set_attributes(fd: int, item: OutputFile | Directory) -> None:
    os.chmod(fd, item.mode & 0o777)  # no set-user-ID: the copy has another owner than the original
    if item.mtime_ns:
        os.utime(fd, ns=(item.mtime_ns, item.mtime_ns))
