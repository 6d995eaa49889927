"""The damage check that every format must pass."""

import random
import tracemalloc
from contextlib import suppress

import msgspec

from ckptfs.adapters import registry
from ckptfs.adapters.arrays import bind, nbytes
from ckptfs.adapters.layout import MAX_HEADER_BYTES
from ckptfs.adapters.sources import BytesSource
from ckptfs.errors import FormatError

EXTREMES = (b"\0", b"\xff", b"\x7f", b"\x80", b"\0" * 8, b"\xff" * 4, b"\xff" * 8, b"\xff\xff\xff\x7f", b"9" * 4)


def damaged_copies(data, seed, rounds):
    rng = random.Random(seed)
    for _ in range(rounds):
        if rng.random() < 0.2:
            yield data[: rng.randrange(len(data))]
            continue
        copy = bytearray(data)
        for _ in range(rng.choice((1, 1, 1, 2, 5))):
            edge = rng.randrange(min(len(data), 1024))  # formats keep their structure near the ends
            at = rng.choice((edge, len(data) - 1 - edge, rng.randrange(len(data))))
            flipped = bytes([data[at] ^ 1 << rng.randrange(8)])
            patch = rng.choice((flipped, rng.randbytes(1), rng.choice(EXTREMES)))[: len(data) - at]
            copy[at : at + len(patch)] = patch
        yield bytes(copy)


def assert_readable_or_refused(data):
    source = BytesSource(data)
    layout = registry.inspect(source)
    assert "cannot be parsed" not in layout.problem, layout.problem
    assert layout.problem or not layout.truncated
    msgspec.msgpack.encode(layout)
    end = 0
    for span in layout.spans:
        assert end <= span.offset <= span.offset + span.length <= len(data)
        end = span.offset + span.length
    list(registry.outline(source))
    for tensor in layout.tensors[:200]:
        if any(part.file for part in tensor.parts):
            continue
        with suppress(FormatError):
            elements = bind(tensor, lambda _: source).open()
            assert elements.size == nbytes(tensor)
            length = min(elements.size, 1 << 16)
            assert len(elements.read(0, length)) == len(elements.read(elements.size - length, length)) == length


def assert_survives_damage(data, seed, rounds=300):
    """Cut and altered copies of `data` give tensors, a reason or a FormatError, and never a huge allocation."""
    assert registry.inspect(BytesSource(data)).format
    tracemalloc.start()
    try:
        for number, copy in enumerate(damaged_copies(data, seed, rounds)):
            try:
                assert_readable_or_refused(copy)
                assert tracemalloc.get_traced_memory()[1] < MAX_HEADER_BYTES
            except Exception as error:
                raise AssertionError(f"damaged copy {number} of seed {seed}: {error!r}") from error
    finally:
        tracemalloc.stop()
