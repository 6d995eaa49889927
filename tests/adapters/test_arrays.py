import itertools
import random
import tracemalloc

import numpy as np
import pytest

from ckptfs.adapters import elements
from ckptfs.adapters.arrays import bind, from_numpy, to_numpy, widen
from ckptfs.adapters.dtypes import dtype_name, is_native, number_width, numpy_dtype
from ckptfs.adapters.layout import Part, Tensor
from ckptfs.adapters.sources import BytesSource, Slice
from ckptfs.errors import FormatError
from tests.adapters.reading import Recording


@pytest.mark.parametrize("dtype", ["uint8", "float16", "int64", "complex128", "S3", "U2"])
def test_chunks_in_any_order_of_axes_and_bytes_make_the_whole_tensor(dtype, monkeypatch):
    monkeypatch.setattr(elements, "_STRIDED_BLOCK_BYTES", 100)
    monkeypatch.setattr(elements, "_SMALL_READ_BYTES", 8)
    rng = random.Random(dtype)
    for _ in range(40):
        shape = tuple(rng.randint(1, 7) for _ in range(rng.randint(0, 4)))
        whole = np.array(np.random.default_rng(0).integers(0, 99, shape)).astype(dtype)
        steps = [rng.randint(2, 7) for _ in shape]
        data, parts = b"pad", []
        for start in itertools.product(*(range(0, size, step) for size, step in zip(shape, steps, strict=True))):
            chunk = whole[(*(slice(at, at + step) for at, step in zip(start, steps, strict=True)), ...)]
            if rng.random() < 0.1:
                chunk[...] = np.zeros((), dtype)
                continue
            order, big = rng.choice("CF"), rng.random() < 0.5
            stored = chunk.astype(chunk.dtype.newbyteorder(">" if big else "<"), order=order)
            strides = tuple(stride // stored.itemsize for stride in stored.strides)
            parts.append(Part(len(data), stored.nbytes, "", start, chunk.shape, strides, big))
            data += stored.tobytes(order)
        array = bind(Tensor("", "t", dtype, shape, tuple(parts)), {"": BytesSource(data)}.get)
        assert to_numpy(array).tobytes() == whole.tobytes()
        offset = rng.randrange(whole.nbytes)
        assert array.open().read(offset, 37) == whole.tobytes()[offset : offset + 37]


def test_a_contiguous_tensor_is_a_slice_of_its_file():
    source = BytesSource(bytes(30))
    tensor = Tensor("", "t", "int32", (2, 1, 3), (Part(4, 24, "f", strides=(3, 99, 1)),))
    assert bind(tensor, {"f": source}.get).open() == Slice(source, 4, 24)


def test_a_transposed_tensor_is_fetched_about_once_when_read_in_order(monkeypatch):
    monkeypatch.setattr(elements, "_STRIDED_BLOCK_BYTES", 256 << 10)
    values = np.arange(1 << 21, dtype="int32").reshape(128, -1)
    file = Recording(values.tobytes())
    tensor = Tensor("", "t", "int32", values.T.shape, (Part(0, file.size, strides=(1, values.shape[1])),))
    source = bind(tensor, lambda _: file).open()
    assert b"".join(source.read(at, 128 << 10) for at in range(0, source.size, 128 << 10)) == values.T.tobytes()
    assert file.total < 2 * file.size


def test_a_terabyte_view_is_read_in_bounded_memory():
    tensor = Tensor("", "t", "uint8", (1 << 30, 1 << 10), (Part(0, 1024, strides=(0, 1)),))
    tracemalloc.start()
    source = bind(tensor, lambda _: BytesSource(bytes(range(256)) * 4)).open()
    last = source.read(source.size - 3, 9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (source.size, last) == (1 << 40, b"\xfd\xfe\xff")
    assert peak < 100 << 20


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e8m0fnu"])
def test_widening_keeps_every_value(name):
    dtype = numpy_dtype(name)
    values = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    wide = to_numpy(widen(from_numpy("t", values)))
    numbers = ~np.isnan(wide)
    assert is_native(wide.dtype.name) and not is_native(name)
    assert numbers.mean() > 0.98
    assert wide[numbers].astype(dtype).tobytes() == values[numbers].tobytes()


def test_numpy_arrays_become_little_endian_and_c_ordered():
    values = np.arange(6, dtype=">i2").reshape(2, 3).T
    assert from_numpy("t", values).open().read(0, 99) == np.array([0, 3, 1, 4, 2, 5], "<i2").tobytes()


def test_dtypes_have_names_and_widths():
    assert [dtype_name(np.dtype(code)) for code in (">f4", "S12", ">U5", "?")] == ["float32", "S12", "U5", "bool"]
    assert [number_width(name) for name in ("complex64", "bfloat16", "S12")] == [4, 2, 1]
    for code in ("O", "M8[s]", "i4,i4"):
        with pytest.raises(FormatError, match="not supported"):
            dtype_name(np.dtype(code))
