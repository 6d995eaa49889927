import hashlib
import io

import ml_dtypes
import numpy as np
import pytest

from ckptfs.adapters import registry
from ckptfs.adapters.arrays import bind, from_numpy, to_numpy
from ckptfs.adapters.layout import Array
from ckptfs.adapters.sources import SourceFile, blocks
from ckptfs.errors import FormatError


def render(arrays):
    return registry.renderers()[".h5"]([from_numpy(name, values) for name, values in arrays.items()])


def load(source, mode="r"):
    import h5py

    return h5py.File(io.BytesIO(b"".join(blocks(source))), mode)


def assert_reads_back(source, arrays):
    layout = registry.inspect(source)
    assert not layout.problem and sorted(tensor.name for tensor in layout.tensors) == sorted(arrays)
    for tensor in layout.tensors:
        found, expected = to_numpy(bind(tensor, lambda _: source)), arrays[tensor.name]
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def test_h5py_loads_the_same_names_and_values():
    codes = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16", "?", "S3"]
    arrays = {f"layer.{code}": np.arange(-3, 3).reshape(2, 3).astype(code) for code in codes}
    arrays |= {"a/b/scalar": np.array(1.5), "a/empty": np.zeros((0, 4)), "..": np.ones(1), "é \n": np.array([2j])}
    with load(render(arrays)) as file:
        for name, values in arrays.items():
            np.testing.assert_array_equal(file[name][...], values, strict=True)
    assert_reads_back(render(arrays), arrays)


@pytest.mark.parametrize(("dtype", "bits"), [(ml_dtypes.bfloat16, "uint16"), (ml_dtypes.float8_e5m2, "uint8")])
def test_h5py_reads_every_value_of_a_narrow_float(dtype, bits):
    arrays = {"w": np.arange(np.iinfo(bits).max + 1).astype(bits).view(dtype)}
    with load(render(arrays)) as file, np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(file["w"][...], arrays["w"].astype("float32"))
    assert_reads_back(render(arrays), arrays)


@pytest.mark.parametrize("count", [0, 1, 8, 9, 64, 65, 700])
def test_a_group_of_any_size_can_be_listed_searched_and_extended(count):
    arrays = {f"{'zé'[number % 2]}{number}": np.array(number) for number in range(count)}
    with load(render(arrays), "r+") as file:
        assert len(file) == count and {name: file[name][()] for name in file} == arrays
        file["added"] = 1
        assert set(file) == {"added", *arrays}
    assert_reads_back(render(arrays), arrays)


def test_no_array_is_opened_until_its_bytes_are_read():
    import h5py

    huge = Array("huge", "float32", (1 << 20, 1 << 20), lambda: pytest.fail("opened"))
    source = registry.renderers()[".h5"]([from_numpy("first", np.arange(99)), huge])
    assert 4 << 40 < source.size < (4 << 40) + 4096
    with h5py.File(SourceFile(source)) as file:
        assert file["huge"].shape == huge.shape


def test_the_bytes_never_change():
    data = b"".join(blocks(render({"a/w": np.arange(6, dtype="float32"), "b": np.array(True)})))
    assert hashlib.sha256(data).hexdigest()[:16] == "6ee73eeb84312023"


@pytest.mark.parametrize(
    "names",
    [[""], ["."], ["/a"], ["a/"], ["a//b"], ["a\0"], ["\udc80"], ["a", "a/b"], ["a/b", "a"], ["a/" * 300 + "w"]],
)
def test_a_name_that_would_change_is_refused(names):
    with pytest.raises(FormatError, match="cannot hold the name"):
        render(dict.fromkeys(names, np.ones(1)))


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.int4, "U3"])
def test_a_dtype_that_hdf5_lacks_is_refused(dtype):
    with pytest.raises(FormatError, match="has no type"):
        render({"w": np.ones(2, dtype)})
