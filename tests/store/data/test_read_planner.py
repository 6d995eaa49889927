import numpy as np
import pytest

from ckptfs.store.log.entries import find
from tests.storing import checkpoint, floats, save

TENSOR = 1 << 20


@pytest.fixture
def cold(connect, monkeypatch):
    """A reader of eight tensors, the file's bytes, where each tensor starts, and which were requested."""
    rng = np.random.default_rng(0)
    data = checkpoint(**{name: floats(rng, TENSOR // 4) for name in "abcdefgh"})
    save(connect(), **{"0.safetensors": data})
    store, asked = connect(), set()
    content = find(store.log.state.root, ("0.safetensors",)).content
    digests = [piece.digest for piece in store.pieces(content).pieces[-8:]]
    get, prefetch = store.chunks.get, store.chunks.prefetch
    monkeypatch.setattr(store.chunks, "get", lambda digest: asked.add(digest) or get(digest))
    monkeypatch.setattr(store.chunks, "prefetch", lambda it: prefetch([asked.add(each) or each for each in it]))
    starts = range(len(data) - 8 * TENSOR, len(data) + 1, TENSOR)
    return store.open(content), data, starts, lambda: [n for n, digest in enumerate(digests) if digest in asked]


@pytest.mark.parametrize(
    ("max_ahead", "read", "requested"), [(None, 2, [2, 3, 4, 5]), (TENSOR, 2, [2, 3]), (None, 0, [0]), (None, 6, [6])]
)
def test_read_ahead_stays_inside_the_announced_range(cold, max_ahead, read, requested):
    reader, data, starts, asked = cold
    reader.will_read(starts[2], starts[6], max_ahead)
    assert reader.read(starts[read], 100) == data[starts[read] :][:100]
    assert asked() == requested


def test_an_announcement_fetches_nothing_until_a_prefetch_or_a_read_and_can_be_withdrawn(cold):
    reader, _, starts, asked = cold
    reader.will_read(starts[2], starts[6])
    assert asked() == []
    reader.prefetch(2 * TENSOR)
    assert asked() == [2, 3]
    reader.may_read_anything()
    reader.read(starts[2], 100)
    assert asked() == list(range(8))
