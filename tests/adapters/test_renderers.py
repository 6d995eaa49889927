import io
import random
import zipfile

import pytest

from ckptfs.adapters.arrays import nbytes
from ckptfs.adapters.containers import zip_writer
from ckptfs.adapters.layout import Array
from ckptfs.adapters.sources import BytesSource, Deferred
from ckptfs.errors import FormatError
from tests.adapters.reading import layout_of, rendered


@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".npz", ".h5", ".params"])
@pytest.mark.parametrize("zip64_from", [0xFFFFFFFF, 3000])
def test_the_size_that_is_announced_is_that_of_the_file(suffix, zip64_from, monkeypatch):
    monkeypatch.setattr(zip_writer, "_ZIP64_FROM", zip64_from)
    rng = random.Random(0)
    for count in (1, 2, 8, 9, 64, 65, 513, *range(10, 20)):
        names = [rng.choice(["", "a/", "a/b/", "\u00e9"]) + "w" * rng.randrange(70) + str(at) for at in range(count)]
        shapes = [(), (0,), (3,), (7, 11), (1000,)]
        arrays = [
            Array(name, rng.choice(["float64", "int8"]), rng.choice(shapes), lambda: BytesSource(bytes(8000)))
            for name in names
        ]
        data = rendered(suffix, arrays)
        assert {it.name: nbytes(it) for it in layout_of(data).tensors} == {it.name: nbytes(it) for it in arrays}
        assert suffix not in (".pt", ".npz") or zipfile.ZipFile(io.BytesIO(data)).testzip() is None


def test_a_source_of_another_size_than_announced_gives_no_bytes():
    with pytest.raises(FormatError, match="3 bytes where 2"):
        Deferred(2, lambda: BytesSource(b"abc")).read(0, 1)


@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".npz", ".h5"])
def test_tensors_that_no_file_could_hold_are_refused(suffix):
    arrays = [Array(str(number), "float64", (1 << 55,), lambda: BytesSource(b"")) for number in range(99)]
    with pytest.raises(FormatError, match="no file can hold"):
        rendered(suffix, arrays)
