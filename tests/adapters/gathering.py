"""The checkpoints in a set of files, by way of layouts that were stored and read back."""

import msgspec

from ckptfs.adapters import registry
from ckptfs.adapters.arrays import bind, to_numpy
from ckptfs.adapters.layout import Layout, Member
from ckptfs.adapters.sources import BytesSource


def files_under(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def member_of(data):
    layout = msgspec.msgpack.decode(msgspec.msgpack.encode(registry.inspect(BytesSource(data))), type=Layout)
    assert "cannot be parsed" not in layout.problem, layout.problem
    return Member(layout.format, len(data), lambda: layout, lambda: BytesSource(data))


def members_of(files):
    return {name: member_of(data) for name, data in files.items()}


def gathered(files):
    return registry.gather(members_of(files))


def values_of(checkpoint, files, group):
    tensors = [tensor for tensor in checkpoint.tensors if tensor.group == group]
    values = {tensor.name: to_numpy(bind(tensor, lambda name: BytesSource(files[name]))) for tensor in tensors}
    assert len(values) == len(tensors)
    return values


def assert_same_arrays(found, expected):
    assert sorted(found) == sorted(expected)
    for name, value in expected.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape), name
        assert found[name].tobytes() == value.tobytes(), name
