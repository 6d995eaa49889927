import io

import numpy as np
import pytest

from ckptfs.adapters.arrays import from_numpy
from ckptfs.adapters.dtypes import numpy_dtype
from ckptfs.errors import FormatError
from tests.adapters.fuzzing import assert_survives_damage
from tests.adapters.reading import layout_of, rendered, values_of, zipped

GRID = np.arange(24).reshape(2, 3, 4)
ARRAYS = {
    "c": GRID.astype("float32"),
    "fortran": np.asfortranarray(GRID),
    "big": np.asfortranarray(GRID * 1j).astype(">c8"),
    "a/text": GRID.astype(">U2"),
    "bytes": GRID.astype("S3"),
    "scalar": np.array(True),
    "empty": np.ones((0, 2), "float16"),
}


def written(write, *args, **options):
    file = io.BytesIO()
    write(file, *args, **options)
    return file.getvalue()


def assert_equal(found, array):
    np.testing.assert_array_equal(found, array.astype(array.dtype.newbyteorder("<")), strict=True)


@pytest.mark.parametrize("name", ARRAYS)
def test_an_npy_file_is_read_and_written(name):
    for version in ((1, 0), (2, 0), (3, 0)):
        assert_equal(values_of(written(np.lib.format.write_array, ARRAYS[name], version))["", ""], ARRAYS[name])
    assert_equal(np.load(io.BytesIO(rendered(".npy", [from_numpy(name, ARRAYS[name])]))), ARRAYS[name])


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_an_npz_file_is_read_but_for_its_objects(write):
    data = written(write, **ARRAYS, objects=np.array([{}]))
    values = values_of(data)
    assert list(values) == [("", name) for name in ARRAYS]
    for name, array in ARRAYS.items():
        assert_equal(values["", name], array)
    assert layout_of(data).problem.startswith("'objects.npy' is left out: it is an array of Python objects")


def test_a_rendered_npz_loads():
    arrays = {**ARRAYS, "": GRID, "file": GRID, "../\u00e9": GRID}
    loaded = np.load(io.BytesIO(rendered(".npz", [from_numpy(*item) for item in arrays.items()])))
    assert loaded.files == list(arrays)
    for name, array in arrays.items():
        assert_equal(loaded[name], array)


def test_an_npz_is_cut_short_until_its_last_write():
    states = []

    class Watched(io.BytesIO):
        def write(self, data):
            states.append(self.getvalue())
            return super().write(data)

    np.savez(Watched(), **ARRAYS)
    assert len(states) > 10
    assert all(layout_of(state).truncated for state in states[1:] if b"PK\5\6" not in state)


@pytest.mark.parametrize("write", [np.save, np.savez, np.savez_compressed])
def test_every_prefix_is_cut_short_and_damage_is_survived(write):
    data = written(write, ARRAYS["big"])
    assert all(layout_of(data[:length]).truncated for length in range(4, len(data)))
    assert_survives_damage(data, seed=3)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (written(np.save, np.array([None])), "Python objects"),
        (written(np.save, np.zeros(1, "i4,f4")), "records"),
        (written(np.save, np.zeros(1, "M8[s]")), "'<M8[s]' is not supported"),
        (written(np.save, GRID).replace(b"shape", b"shope"), "damaged header"),
        (written(np.save, GRID) * 2, "after its first array"),
        (b"\x93NUMPY\x09\0\0\0", "known version"),
        (b"\x93NUMPY\x02\0\xff\xff\xff\xff", "more than 1 MiB"),
        (zipped({"a.npy": written(np.save, GRID)[:-1]}), "shorter than its header says"),
        (zipped({"a.npy": written(np.save, GRID), "notes": b""}), "'notes' is left out"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_shown_has_a_reason(data, reason):
    layout = layout_of(data)
    assert reason in layout.problem and not layout.truncated


@pytest.mark.parametrize(
    ("suffix", "names", "dtype", "reason"),
    [
        (".npy", "ab", "int8", "one array, not 2"),
        (".npy", "a", "bfloat16", "no dtype bfloat16"),
        (".npz", "a", "bfloat16", "no dtype bfloat16"),
        (".npz", ["a", "a.npy"], "int8", "cannot tell"),
        (".npz", ["a\0"], "int8", "cannot hold the name"),
    ],
)
def test_what_the_formats_cannot_hold_is_refused(suffix, names, dtype, reason):
    with pytest.raises(FormatError, match=reason):
        rendered(suffix, [from_numpy(name, np.zeros(1, numpy_dtype(dtype))) for name in names])
