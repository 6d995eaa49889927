"""Files that only early or rare writers leave."""

import io
import pickle
import struct
import tarfile
from unittest import mock

import h5py
import numpy as np

from tests.adapters.reading import saved


def as_torch_04(value):
    """torch.save, with parameters reduced as torch 0.4 reduced them. That release is not on PyPI."""
    import torch

    def reduced(self, _):
        return torch.nn.Parameter, (self.data, self.requires_grad)

    with mock.patch.object(torch.nn.Parameter, "__reduce_ex__", reduced):
        return saved(value, _use_new_zipfile_serialization=False)


def as_torch_tar(value, format=tarfile.PAX_FORMAT):
    """torch's first format, which it still loads but no longer writes. All tensors are float32."""
    import torch

    tensors = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, it):
            return str(tensors.setdefault(id(it), (id(it), it))[0]) if isinstance(it, torch.Tensor) else None

    def dump(it):
        return pickle.dumps(it, 2)

    Pickler(pickled := io.BytesIO(), 2).dump(value)
    storages = {it.untyped_storage().data_ptr(): bytes(it.untyped_storage()) for _, it in tensors.values()}
    members = {
        "sys_info": dump({"protocol_version": 1000, "little_endian": True}),
        "pickle": pickled.getvalue(),
        "tensors": dump(len(tensors)),
        "storages": dump(len(storages)),
    }
    for key, it in tensors.values():
        members["tensors"] += dump((key, it.untyped_storage().data_ptr(), torch.FloatTensor))
        members["tensors"] += struct.pack(f"<{2 * it.ndim + 2}q", it.ndim, *it.shape, *it.stride(), it.storage_offset())
    for key, data in storages.items():
        members["storages"] += dump((key, "cpu", torch.FloatStorage)) + struct.pack("<q", len(data) // 4) + data
    members["storages"] += dump([])
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def scripted_with_an_empty_buffer():
    import torch

    module = torch.nn.Sequential(torch.nn.Linear(2, 3))
    module.register_buffer("empty", torch.empty(0))
    torch.jit.save(torch.jit.trace(module, torch.ones(2)), file := io.BytesIO())
    return file.getvalue(), module.state_dict()


def hdf5_at_each_stage(folder, libver="earliest"):
    """An HDF5 file as it is on the disk at each stage of its writing."""
    path, stages = folder / "stages.h5", {}
    with h5py.File(path, "w", libver=libver) as file:
        stages["created"] = path.read_bytes()
        file["w"] = np.arange(100_000, dtype="f4")
        stages["written"] = path.read_bytes()
        file.flush()
        stages["flushed"] = path.read_bytes()
        file["more"] = np.ones(100_000, "f4")
        stages["continued"] = path.read_bytes()
    return stages | {"closed": path.read_bytes()}
