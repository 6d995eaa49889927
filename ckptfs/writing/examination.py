"""Finding the tensors that hold NaN or infinity in a file that is being stored.

The peaks of a chunk clear nearly all of a file. What they leave open is read again: chunks with a NaN, and tensors
that are compressed or big-endian, or that are not cut at their own ends.
"""

import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from ckptfs.adapters.dtypes import itemsize
from ckptfs.adapters.elements import open_elements
from ckptfs.adapters.layout import OPTIMIZER, Layout, Part, Source, Tensor
from ckptfs.adapters.sources import Slice, blocks
from ckptfs.adapters.tensorflow.bundle import data_tensors
from ckptfs.catalog.contents import StoredContents
from ckptfs.catalog.members import follow
from ckptfs.errors import Damaged, StoreError
from ckptfs.store.data.peaks import Peaks, peaks_of
from ckptfs.store.data.pieces import PieceList
from ckptfs.store.log.entries import Content, Directory, File, NotFinite, Path, Piece
from ckptfs.writing.float_bits import FINITE, FLOAT_BITS, INF, NAN, FloatBits, Kinds

log = logging.getLogger(__name__)

# TensorFlow may write an index under a temporary name. Those in PREFIX_temp/ are merged into another.
_INDEX = re.compile(r"(?!.*_temp[^/]*/part-[^/]*$)(.*)\.index(\.tempstate[0-9]+)?", re.DOTALL)

OpenFile = Callable[[Path], Source | None]


@dataclass(frozen=True)
class Evidence:
    """What is known of a file's numbers without reading them."""

    pieces: PieceList
    peaks: Mapping[tuple[bytes, int], Peaks | None] = field(default_factory=dict)  # by digest and width
    was_finite: Callable[[int, int], bool] = lambda start, end: False  # a range that an earlier version had too

    def kinds(self, number: int, bits: FloatBits) -> Kinds | None:
        """Return what is not finite in one of the pieces, or None if only reading it can tell."""
        piece = self.pieces.pieces[number]
        if not (piece.digest or piece.literal):
            return FINITE
        peaks = self.peaks.get((piece.digest, bits.width)) if piece.digest else peaks_of(piece.literal, bits.width)
        return peaks and bits.kinds_by(peaks)


def examined(
    content: Content,
    path: Path,
    source: Source,
    layout: Layout,
    evidence: Evidence,
    open_other: OpenFile,
) -> Content:
    """Return `content` with the ranges of its tensors that are not finite. An optimizer's are not looked at.

    TensorFlow's data files say nothing of themselves, so they are read when their index is stored, which is written
    after them. `open_other` gives the file at a path, if there is one.
    """
    runs = _examine(source, layout.tensors, evidence)
    if index := _INDEX.fullmatch("/".join(path)):
        for suffix, tensors in data_tensors(layout).items():
            with suppress(Damaged):  # which is the data file's fault, and no reason to refuse the index
                if data := open_other(tuple(f"{index[1]}{suffix}".split("/"))):
                    runs += [replace(run, suffix=suffix) for run in _examine_unseen(data, tensors)]
    return replace(content, not_finite=tuple(runs))


def open_stored(contents: StoredContents, runs: Callable[[], Directory], path: Path) -> Source | None:
    """Open the file at `path` in the tree that `runs` gives, if there is one."""
    file = follow(runs(), path)
    return contents.open_whole(file.content) if isinstance(file, File) else None


def _examine_unseen(source: Source, tensors: Iterable[Tensor]) -> list[NotFinite]:
    whole = [tensor for tensor in tensors if tensor.parts[0].offset + tensor.parts[0].length <= source.size]
    whole.sort(key=lambda tensor: tensor.parts[0].offset)
    return _examine(source, whole, Evidence(PieceList([Piece(source.size, digest=b"not measured")])))


def _examine(source: Source, tensors: Iterable[Tensor], evidence: Evidence) -> list[NotFinite]:
    found: dict[tuple[int, int], Kinds] = {}
    for tensor in tensors:
        if bits := FLOAT_BITS.get(tensor.dtype):
            for part in tensor.parts:
                kinds = FINITE if tensor.group == OPTIMIZER else _kinds(source, tensor, part, bits, evidence)
                place = part.offset, part.length
                found[place] = found[place] | kinds if place in found else kinds
    return list(_runs(found)) if any(found.values()) else []


def _kinds(source: Source, tensor: Tensor, part: Part, bits: FloatBits, evidence: Evidence) -> Kinds:
    start, end, kinds = part.offset, part.offset + part.length, FINITE
    if part.encoding or part.big_endian:
        is_open = part.length and not evidence.was_finite(start, end)
        return _read_elements(source, tensor, part, bits) if is_open else FINITE
    for number in evidence.pieces.covering(start, end):
        left, right = evidence.pieces.starts[number : number + 2]
        known = None if (start - left) % bits.width else evidence.kinds(number, bits)
        if known == FINITE or evidence.was_finite(low := max(left, start), high := min(right, end)):
            continue
        if part.strides and math.prod(_shape(tensor, part)) * itemsize(tensor.dtype) < part.length:
            return _read_elements(source, tensor, part, bits)  # the numbers between its own are another's
        if known is None or (low, high) != (left, right):
            low, high = low - (low - start) % bits.width, high + (start - high) % bits.width
            known = _read(Slice(source, low, high - low), bits)
        if (kinds := kinds | known) == NAN | INF:
            break
    return kinds


def _shape(tensor: Tensor, part: Part) -> tuple[int, ...]:
    """The part's shape, with each repeated number once."""
    shape = part.shape or tensor.shape
    return tuple(size if step else 1 for size, step in zip(shape, part.strides, strict=True)) if part.strides else shape


def _read_elements(source: Source, tensor: Tensor, part: Part, bits: FloatBits) -> Kinds:
    alone = replace(tensor, shape=_shape(tensor, part), parts=(replace(part, start=None),))
    try:
        return _read(open_elements(alone, lambda _: source), bits)
    except (StoreError, Damaged, OSError):
        raise
    except Exception as error:  # a tensor that cannot be decoded must not stop the file from being stored
        log.debug("%r is not examined: %r", tensor.name, error)
        return FINITE


def _read(numbers: Source, bits: FloatBits) -> Kinds:
    return FINITE.union(*map(bits.kinds_in, blocks(numbers)))


def _runs(found: dict[tuple[int, int], Kinds]) -> Iterator[NotFinite]:
    """Join neighbours of the same kinds, so that a model that is NaN throughout takes one range."""
    run, is_open = None, False
    for (offset, length), kinds in sorted(found.items(), key=lambda item: (item[0][0], -item[0][1])):
        if not length or (run and offset + length <= run.offset + run.length):  # a view of a tensor in the run
            continue
        names = tuple(sorted(kinds))
        if run and is_open and names == run.kinds:
            run = NotFinite(run.offset, offset + length - run.offset, names)
        elif kinds:
            yield from [run] if run else ()
            run = NotFinite(offset, length, names)
        is_open = bool(kinds)
    yield from [run] if run else ()
