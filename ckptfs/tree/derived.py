"""The read-only nodes that models/ is made of, and what they are computed from."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Protocol

from ckptfs.adapters.layout import Layout, Source
from ckptfs.store.entries import Content


class Contents(Protocol):
    """The bytes and the stored tensor index of files in runs/. Both may wait for the store, and raise its errors."""

    def open(self, content: Content) -> Source: ...

    def layout(self, content: Content) -> Layout: ...


@dataclass(frozen=True)
class Folder:
    mtime_ns: int
    names: Callable[[], Iterable[str]]
    child: Callable[[str], "Node | None"]  # may know names that are not listed


@dataclass(frozen=True)
class Blob:
    mtime_ns: int
    size: int
    version: Hashable  # equal only for equal bytes: the kernel keeps its cached pages for as long as this holds
    open: Callable[[], Source]


@dataclass(frozen=True)
class Link:
    mtime_ns: int
    target: str


Node = Folder | Blob | Link
