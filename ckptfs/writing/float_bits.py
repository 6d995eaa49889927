"""Telling NaN and infinity from a float's bits. NumPy's own tests are slow or absent for 8 and 16 bits."""

from typing import NamedTuple

import numpy as np

from ckptfs.store.data.peaks import Peaks, peaks_of

Kinds = frozenset[str]

FINITE: Kinds = frozenset()
INF: Kinds = frozenset({"inf"})
NAN: Kinds = frozenset({"nan"})


class FloatBits(NamedTuple):
    width: int
    infinity: int = 0  # its bits without the sign, with NaN in all above; 0 for a dtype that has none
    nans: tuple[int, ...] = ()  # of such a dtype

    def kinds_in(self, data: bytes) -> Kinds:
        """Return what is not finite among these little-endian numbers."""
        if (peaks := peaks_of(data, self.width)) and (kinds := self.kinds_by(peaks)) is not None:
            return kinds
        bits = np.frombuffer(data, f"<u{self.width}", len(data) // self.width)
        if not self.infinity:
            return NAN if any((bits == nan).any() for nan in self.nans) else FINITE
        magnitudes = bits & bits.dtype.type((1 << 8 * self.width - 1) - 1)
        nan, inf = (magnitudes > self.infinity).any(), (magnitudes == self.infinity).any()
        return (NAN if nan else FINITE) | (INF if inf else FINITE)

    def kinds_by(self, peaks: Peaks) -> Kinds | None:
        """Return what is not finite among numbers with these peaks, or None if only reading them can tell."""
        sign = 1 << 8 * self.width - 1
        top = max(peaks.signed, peaks.unsigned - sign)
        if not self.infinity:
            return FINITE if all(0 < nan % sign > top or nan > peaks.unsigned for nan in self.nans) else None
        return FINITE if top < self.infinity else INF if top == self.infinity else None


_SINGLE, _DOUBLE = FloatBits(4, 0xFF << 23), FloatBits(8, 0x7FF << 52)

# By dtype. Those of 4 and 6 bits have neither NaN nor infinity.
FLOAT_BITS = {
    "float64": _DOUBLE,
    "complex128": _DOUBLE,
    "float32": _SINGLE,
    "complex64": _SINGLE,
    "float16": FloatBits(2, 0x7C00),
    "bfloat16": FloatBits(2, 0x7F80),
    "float8_e5m2": FloatBits(1, 0x7C),
    "float8_e4m3": FloatBits(1, 0x78),
    "float8_e3m4": FloatBits(1, 0x70),
    "float8_e4m3fn": FloatBits(1, nans=(0x7F, 0xFF)),
    "float8_e8m0fnu": FloatBits(1, nans=(0xFF,)),
    **dict.fromkeys(("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e4m3b11fnuz"), FloatBits(1, nans=(0x80,))),
}
