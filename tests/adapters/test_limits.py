"""Files just past each stated limit are refused, and large ones of a real kind are not."""

import io
import pickle
import struct

import numpy as np
import pytest

from ckptfs.adapters import limits
from ckptfs.adapters.containers import unpickle, zip_reader
from ckptfs.adapters.containers.hdf5 import objects, superblock
from ckptfs.adapters.layout import Member
from ckptfs.adapters.metadata import read_json
from ckptfs.adapters.sources import BLOCK_BYTES, BytesSource
from ckptfs.errors import FormatError
from tests.adapters.reading import layout_of, saved, zipped

PAST = 1_000_001


def torch_file(pickled):
    return zipped({"archive/data.pkl": pickled})


def zip_listing(name):
    """One member, listed over and over, with an end record that says one."""
    data = zipped({name: b""})
    start, end = data.index(zip_reader.CENTRAL_MAGIC), data.index(zip_reader.END_MAGIC)
    listing = data[start:end] * PAST
    return data[:start] + listing + zip_reader.END.pack(zip_reader.END_MAGIC, 0, 0, 1, 1, len(listing), start, 0)


def safetensors_file(entries):
    return struct.pack("<Q", len(entries) + 7) + b"{" + entries + b'"z":0}'


def tensorflow_index(entries):
    def varint(number):
        return bytes(number >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)) + b"\0"

    restarts = struct.pack("<2I", 0, 1)
    block = b"\0\0\x06\x08\x01\x1a\x02\x08\x01" + entries + restarts
    top = b"\0\x01\x06\xff\0" + varint(len(block)) + restarts
    footer = (b"\0\0" + varint(len(block) + 5) + varint(len(top))).ljust(40, b"\0")
    return block + bytes(5) + top + bytes(5) + footer + (0xDB4775248B80FB57).to_bytes(8, "little")


OUTSIZE = {
    "dicts": (lambda: torch_file(b"}" * (48 << 20) + b"."), "4,000,000 operations besides its tensors"),
    "numbers": (lambda: torch_file(b"]" + (b"(" + b"K\1" * 1000 + b"e") * 25_000 + b"."), "besides its tensors"),
    "archives": (lambda: torch_file(b"}" * 500_000 + b"." * 2) * 50, "besides its tensors"),
    "text": (lambda: torch_file(b"V" + b"a" * (70 << 20) + b"\n."), "more than 32 MiB"),
    "views": (lambda: torch_file(b"(NNNNNNNNNNNNNNNNNtq\0Q0" * PAST + b"N."), "1,000,000 tensors"),
    "empty archives": (lambda: torch_file(b"N.") * 200_001, "200,000 archives"),
    "npz": (lambda: zip_listing("a.npy"), "1,000,000 members"),
    "safetensors": (lambda: safetensors_file(b'"a":{"data_offsets":[0,0]},' * PAST), "1,000,000 tensors"),
    "header": (lambda: safetensors_file(b'"a":0,' * 2_000_001), "2,000,000 values"),
    "keras": (lambda: zipped({"config.json": b"[" + b"{}," * 2_000_001, "model.weights.h5": b""}), "4,000,000 values"),
    "index": (lambda: tensorflow_index(b"\0\1\0a" * PAST), "1,000,000 tensors"),
    "record": (lambda: tensorflow_index(b"\0\1\x80\x80\x80\1a" + b"\x08\1" * (1 << 20)), "1,000,000 fields"),
    "mxnet": (lambda: struct.pack("<3Q", 0x112, 0, PAST), "1,000,000 tensors"),
    "name": (lambda: struct.pack("<3QI2Q", 0x112, 0, 1, 0, 1, 200 << 20), "64 KiB"),
}


@pytest.mark.parametrize("kind", OUTSIZE)
def test_an_outsize_file_is_refused(kind):
    make, reason = OUTSIZE[kind]
    layout = layout_of(make())
    assert reason in layout.problem
    assert not layout.tensors and not layout.truncated


def test_outsize_json_is_refused():
    source = BytesSource(b"[" + b"0," * 4_000_000 + b"0]")
    with pytest.raises(FormatError, match="4,000,000 values"):
        read_json(Member("", source.size, None, lambda: source))


def test_a_mark_between_two_blocks_counts_once():
    for shift in range(5):
        data = bytes(BLOCK_BYTES - shift) + b"mark,"
        assert limits.count(BytesSource(data), 0, len(data), b"mark", b",") == [1, 1]


def test_tensors_and_long_lists_do_not_use_up_the_other_operations(monkeypatch):
    import torch

    monkeypatch.setattr(unpickle, "MAX_OTHER_OPERATIONS", 10_000)
    monkeypatch.setattr(unpickle, "_LARGE_PICKLE", 0)
    layers = torch.nn.ModuleList(torch.nn.Linear(1, 1) for _ in range(1000))
    state = {"model": layers, "arrays": [np.ones(1) for _ in range(1000)], "order": list(range(30_000))}
    assert len(layout_of(saved(state)).tensors) == 3000
    assert unpickle.load(BytesSource(pickle.dumps(state["order"]))).value == state["order"]


@pytest.mark.parametrize("version", ["earliest", "latest"])
def test_hdf5_links_and_other_structures(monkeypatch, version):
    import h5py

    with h5py.File(buffer := io.BytesIO(), "w", libver=version) as file:
        for number in range(100):
            file[f"group/{number}"] = np.ones(1)
    monkeypatch.setattr(superblock, "MAX_OTHER_STRUCTURES", 50)
    monkeypatch.setattr(objects, "_MANY_OBJECTS", 1)
    assert len(layout_of(buffer.getvalue()).tensors) == 100
    with h5py.File(buffer, "a") as file:
        file.attrs["layer_names"] = np.array([b"a"] * 10_000)
    assert "50 structures" in layout_of(buffer.getvalue()).problem
    with h5py.File(buffer, "a") as file:
        del file.attrs["layer_names"]
    monkeypatch.setattr(superblock, "MAX_LINKS", 100)
    assert "100 groups and datasets" in layout_of(buffer.getvalue()).problem


def test_a_refused_file_is_stored_byte_for_byte(tmp_path):
    from ckptfs.api.fsspec.filesystem import CkptfsFileSystem

    files, data = CkptfsFileSystem(str(tmp_path / "store")), OUTSIZE["header"][0]()
    files.pipe("m/step-1.safetensors", data)
    assert files.cat("m/step-1.safetensors") == data


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_chunks_of_a_distributed_checkpoint_do_not_use_up_the_other_operations(monkeypatch, tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp

    dcp.save({"model": {f"layer{number}": torch.ones(1, 1) for number in range(1000)}}, checkpoint_id=tmp_path)
    monkeypatch.setattr(unpickle, "MAX_OTHER_OPERATIONS", 15_000)
    assert len(layout_of((tmp_path / ".metadata").read_bytes()).detail) == 1000
    assert len(layout_of((tmp_path / "__0_0.distcp").read_bytes()).tensors) == 1000
