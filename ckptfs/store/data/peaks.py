"""The largest numbers of a chunk, found while it is in the processor's cache for hashing."""

from typing import NamedTuple

import numpy as np

from ckptfs.store.backends.interface import Bytes

_INTEGERS = {width: (np.dtype(f"<i{width}"), np.dtype(f"<u{width}")) for width in (1, 2, 4, 8)}
_SHORT = 32 << 10  # below this `argmax` is the faster, since a call of it costs less


class Peaks(NamedTuple):
    """The maximum of a chunk's numbers as signed and as unsigned integers.

    Floats of one sign are ordered as their bits are, with infinity and then NaN on top. So these two tell whether
    all are finite, in whichever dtype of that width they turn out to be.
    """

    signed: int
    unsigned: int


def peaks_of(data: Bytes, width: int) -> Peaks | None:
    """Return the peaks of little-endian numbers, or None if `data` is not a whole number of them."""
    if width not in _INTEGERS or not data or len(data) % width:
        return None
    signed, unsigned = np.frombuffer(data, _INTEGERS[width][0]), np.frombuffer(data, _INTEGERS[width][1])
    if len(data) < _SHORT:
        return Peaks(signed.item(signed.argmax()), unsigned.item(unsigned.argmax()))
    return Peaks(int(signed.max()), int(unsigned.max()))
