import random
from contextlib import suppress

import blosc
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs.store.data import codec


def stored(raw, width, base=None):
    return bytes(codec.encode(raw, width, base))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.binary(max_size=70), st.integers(1, 40), st.sampled_from([1, 2, 3, 4, 8, 16]), st.randoms())
def test_any_bytes_come_back_alone_and_as_a_delta(unit, repeats, width, rng):
    raw = unit * repeats
    base = rng.randbytes(len(raw))
    assert codec.decode(stored(raw, width)) == raw
    assert codec.decode(stored(raw, width, base), base) == raw


@pytest.mark.parametrize(("dtype", "ratio"), [(np.float32, 0.85), (ml_dtypes.bfloat16, 0.69)])
def test_weights_shrink_even_when_their_width_has_to_be_guessed(dtype, ratio):
    raw = (0.02 * np.random.default_rng(0).standard_normal(500_000)).astype(dtype).tobytes()
    assert len(stored(raw, np.dtype(dtype).itemsize)) < ratio * len(raw)
    assert len(stored(b"x" + raw, codec.guess_width(b"x" + raw))) < ratio * len(raw)


def test_damage_gives_other_bytes_or_a_value_error_and_nothing_else():
    rng, raw = random.Random(0), np.linspace(0, 1, 3000, dtype=np.float32).tobytes()
    for _ in range(2000):
        data = bytearray(stored(raw, 4))
        data[rng.randrange(rng.choice([40, len(data)]))] = rng.randrange(256)
        with suppress(ValueError):
            assert (
                len(codec.decode(bytes(data[: rng.choice([len(data), rng.randrange(len(data))])]))) <= codec.MAX_CHUNK
            )


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(1, 70_000), st.sampled_from([1, 2, 4, 8]), st.integers(0, 99))
def test_a_chunk_is_a_frame_that_blosc_reads(size, width, seed):
    raw = np.random.default_rng(seed).standard_normal(size).astype(np.float32).tobytes()[:size]
    assert blosc.decompress(stored(raw, width)) == raw
