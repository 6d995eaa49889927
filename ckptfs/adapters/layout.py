"""The vocabulary that all adapters share: where a file's tensors lie, and what an adapter provides."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from msgspec import Struct

MAX_TENSORS = 1_000_000
MAX_HEADER_BYTES = 256 << 20
MAX_NESTING = 200
MAX_RANK = 32

MODEL = "model"
OPTIMIZER = "optimizer"


class Stream(Protocol):
    """Bytes that may still be arriving: `read` waits for them, and is short only at the end of the file."""

    def read(self, offset: int, length: int) -> bytes: ...


class Source(Stream, Protocol):
    """The bytes of a finished file. Safe to read from several threads."""

    @property
    def size(self) -> int: ...


class Span(Struct, frozen=True, array_like=True, gc=False):
    """A run of array data in a file. Chunks are cut at its ends, so equal tensors are stored once."""

    offset: int
    length: int
    width: int  # bytes in one number, for the codec; 1 where the bytes are not numbers
    key: str  # names the same data in the next step's file, for deltas


class Part(Struct, frozen=True, array_like=True, gc=False):
    """A box of a tensor's elements, and the bytes that hold it."""

    offset: int
    length: int
    file: str = ""  # empty for the file that the layout describes; in a Checkpoint, always a member's name
    start: tuple[int, ...] | None = None  # the box's corner and shape; None for the whole tensor
    shape: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None  # in elements; None for C order
    big_endian: bool = False
    # Where the bytes are not plain elements: the key of an Adapter.decoders entry, and what that decoder needs.
    encoding: str = ""
    detail: Any = None


class Tensor(Struct, frozen=True, array_like=True, gc=False):
    """One named array. Elements that no part covers are zero, and a later part covers an earlier one."""

    group: str  # MODEL, OPTIMIZER, another key of the file ("ema"), or empty where the file is one flat set of tensors
    name: str
    dtype: str  # NumPy's or ml_dtypes' name: "float32", "bfloat16", "bool"
    shape: tuple[int, ...]
    parts: tuple[Part, ...]


class Layout(Struct, frozen=True, omit_defaults=True):
    """What one file's own bytes say. It is stored with the file, so it must not depend on the file's name."""

    format: str = ""  # empty for a file that is no checkpoint
    tensors: tuple[Tensor, ...] = ()
    spans: tuple[Span, ...] = ()  # in order, without overlap
    metadata: dict[str, Any] = {}  # JSON values; "step" and "epoch" where the file records them
    detail: Any = None  # msgpack values for the adapter's own `join`
    problem: str = ""  # why there are no tensors, or why some are left out
    truncated: bool = False


@dataclass(frozen=True)
class Member:
    """One file among those that may make up a checkpoint. Nothing is read until it is asked for."""

    format: str
    size: int
    layout: Callable[[], Layout]
    open: Callable[[], Source]


@dataclass(frozen=True)
class Checkpoint:
    """What one save call wrote: a single file, or files that only make sense together."""

    path: str  # what the framework's own loader takes, named as the members are; "" for their directory itself
    format: str
    files: tuple[str, ...]
    tensors: tuple[Tensor, ...] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)
    problem: str = ""
    incomplete: str = ""  # what is missing or cut short


@dataclass(frozen=True, slots=True)
class Array:
    """A tensor apart from any file, as writers take it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    open: Callable[[], Source]  # its elements: C order, little-endian, fetched as they are read


# Gives a file that holds the arrays. Its size is exact at once, and no array is opened until its bytes are read.
# Raises FormatError where the format cannot hold them.
Renderer = Callable[[Sequence[Array]], Source]

# Gives the plain elements of an encoded part, from the file that holds it. Strides and byte order apply afterwards.
Decoder = Callable[[Source, Tensor, Part], Source]


@dataclass(frozen=True)
class Adapter:
    """A format. A module of this package offers one as `ADAPTER`."""

    format: str
    # Whether a file, perhaps cut short, is of this format. Cheap, and true for at most one adapter.
    claims: Callable[[Source], bool]
    # Raises Truncated or FormatError.
    inspect: Callable[[Source], Layout]
    # The spans that `inspect` will report, found front to back while the file is written; none for another format.
    outline: Callable[[Stream], Iterator[Span]] | None = None
    # The checkpoints that take several files, among members named by relative POSIX paths. Reads no weights.
    join: Callable[[Mapping[str, Member]], Iterable[Checkpoint]] | None = None
    decoders: Mapping[str, Decoder] = field(default_factory=dict)
    renderers: Mapping[str, Renderer] = field(default_factory=dict)  # by file suffix: ".pt"
