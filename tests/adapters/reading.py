"""Reading files through the adapters, and making torch files to read."""

import io
import zipfile

from ckptfs.adapters import registry
from ckptfs.adapters.arrays import bind, to_numpy
from ckptfs.adapters.sources import BytesSource, blocks


class Recording(BytesSource):
    """Remembers the ranges that were asked for."""

    def __init__(self, data):
        super().__init__(data)
        self.reads = []

    def read(self, offset, length):
        self.reads.append((offset, length))
        return super().read(offset, length)

    @property
    def total(self):
        return sum(length for _, length in self.reads)


def layout_of(data):
    return registry.inspect(BytesSource(data))


def values_of(data):
    """The file's arrays, by group and name."""
    source = BytesSource(data)
    return {(t.group, t.name): to_numpy(bind(t, lambda _: source)) for t in registry.inspect(source).tensors}


def rendered(suffix, arrays):
    source = registry.renderers()[suffix](arrays)
    data = b"".join(blocks(source))
    assert len(data) == source.size
    return data


def saved(value, **options):
    import torch

    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def zipped(members, method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def assert_same(array, tensor):
    import torch

    plain = tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    assert (array.dtype.name, array.shape) == (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
    assert array.tobytes() == bytes(plain.untyped_storage())
