"""Files in a store, with no mount."""

import os

import numpy as np

from ckptfs.adapters import registry
from ckptfs.adapters.arrays import from_numpy
from ckptfs.adapters.sources import BytesSource
from ckptfs.store.log.edits import Remove
from ckptfs.store.log.entries import File, walk
from ckptfs.writing.saver import NewFile, Saver

# The seeded fault tests run this many times as long.
SOAK = int(os.environ.get("CKPTFS_SOAK", "1"))


def save(store, saver=None, **files):
    (saver or Saver(store)).save({(name,): NewFile(BytesSource(data)) for name, data in files.items()})


def remove(store, *names):
    store.commit(lambda state: [Remove(name.encode(), 0) for name in names])


def read_all(store):
    entries = walk(store.log.refresh().root)
    files = {"/".join(path): entry.content for path, entry in entries if isinstance(entry, File)}
    return {name: store.open(content).read(0, content.size) for name, content in files.items()}


def checkpoint(**arrays):
    """A safetensors file."""
    source = registry.renderers()[".safetensors"]([from_numpy(name, array) for name, array in arrays.items()])
    return source.read(0, source.size)


def floats(seed, count=100_000):
    return np.random.default_rng(seed).standard_normal(count).astype(np.float32)


def nudged(array, seed):
    """With one number in fifty changed, so that it is stored as a delta."""
    array = array.copy()
    array[seed % 50 :: 50] *= np.float32(1.0001)
    return array
