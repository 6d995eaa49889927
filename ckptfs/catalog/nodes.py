"""The read-only nodes that models/ is made of, and what they are computed from."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Protocol

from msgspec import Struct

from ckptfs.adapters.layout import Layout, Source
from ckptfs.errors import CkptfsError
from ckptfs.store.log.entries import Content


class Contents(Protocol):
    """The bytes and the stored tensor index of files in runs/. Both may wait for the store, and raise its errors."""

    def open(self, content: Content) -> Source: ...

    def layout(self, content: Content) -> Layout: ...

    def is_damaged(self, content: Content) -> bool: ...

    def lost_commits(self) -> CkptfsError | None:
        """Why the tree may lack some of what was saved, if it may."""

    def step_patterns(self) -> Mapping[str, str]:
        """The store's setting for each model that has one."""

    def command(self, name: str, *arguments: str) -> str:
        """The line to type for a ckptfs command on this store."""


class Folder(Struct, frozen=True):
    mtime_ns: int
    names: Callable[[], Iterable[str]]
    child: Callable[[str], "Node | None"]  # may know names that are not listed


class Blob(Struct, frozen=True):
    mtime_ns: int
    size: int
    version: Hashable  # equal only for equal bytes: the kernel keeps its cached pages for as long as this holds
    open: Callable[[], Source]


class Link(Struct, frozen=True):
    mtime_ns: int
    target: str


Node = Folder | Blob | Link
