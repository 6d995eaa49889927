import io
import struct
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from ckptfs.adapters import registry
from ckptfs.adapters.arrays import from_numpy
from ckptfs.adapters.layout import Array
from ckptfs.adapters.mxnet import params_file
from ckptfs.adapters.sources import BytesSource, blocks
from ckptfs.errors import FormatError, Truncated
from tests.adapters.fuzzing import assert_survives_damage
from tests.adapters.gathering import assert_same_arrays, files_under, gathered, values_of

HERE = Path(__file__).parent
DTYPES = "float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool", ml_dtypes.bfloat16
GIVEN = {f"arg:é/{index}": np.arange(6).reshape(2, 3).astype(dtype) for index, dtype in enumerate(DTYPES)}
GIVEN |= {"scalar": np.array(7), "empty": np.zeros((0, 3), "float32")}
OLD_HEADERS = {"v1": struct.pack("<Ii2q", 0xF993FAC8, 2, 1, 2), "v0": struct.pack("<3I", 2, 1, 2)}


def rendered(**options):
    return b"".join(blocks(params_file.render([from_numpy(*item) for item in GIVEN.items()], **options)))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mxnet")
    given = {"classic-rendered": rendered(), "numpy": rendered(numpy_shape=True)}
    for name, header in OLD_HEADERS.items():
        body = struct.pack("<3i2fQQ", 1, 0, 0, 1.5, -2, 1, 1)
        given[f"classic-{name}"] = struct.pack("<3Q", 0x112, 0, 1) + header + body + b"w"
    (directory / "given").mkdir()
    for name, data in given.items():
        (directory / f"given/{name}.params").write_bytes(data)
    python = HERE.parents[2] / ".venv-mxnet/bin/python"
    subprocess.run([python, HERE / "mxnet_writer.py"], cwd=directory, check=True)
    return files_under(directory)


def live(files, name):
    return dict(np.load(io.BytesIO(files[f"{name}.npz"])))


def read(files, name):
    (checkpoint,) = gathered({name: files[name]})
    assert (checkpoint.format, checkpoint.problem, checkpoint.incomplete) == ("mxnet", "", "")
    return values_of(checkpoint, files, "")


@pytest.mark.parametrize(
    "stem",
    ["gluon", "export-0007", "net-0002", "list", "sparse", "blocks", "numpy", "given/classic-v1", "given/classic-v0"],
)
def test_every_array_equals_what_mxnet_holds(files, stem):
    assert_same_arrays(read(files, f"{stem}.params"), live(files, f"{stem}.params"))


def test_a_sparse_array_that_was_saved_while_being_computed_has_its_values(files):
    data = files["blocks.params"]
    at = data.index(struct.pack("<Iii", 0xF993FAC9, 2, 1)) + 12
    raced = {"blocks.params": data[:at] + bytes(8) + data[at + 8 :]}
    assert_same_arrays(read(raced, "blocks.params"), live(files, "blocks.params"))


def test_a_huge_and_nearly_empty_array_is_shown_as_its_components(files):
    expected = {"w.data": np.array([[1, 2]], "float32"), "w.indices": np.array([7])}
    assert_same_arrays(read(files, "absurd.params"), expected)
    metadata = params_file.inspect(BytesSource(files["absurd.params"])).metadata
    assert metadata == {"sparse": {"w": {"storage": "row_sparse", "shape": [10**9, 2]}}}


def test_each_epoch_has_the_symbol_file_and_its_own_states(files):
    found = gathered(
        {f"run/{name}": data for name, data in files.items() if name.startswith("net") and "npz" not in name}
    )
    assert {checkpoint.path: checkpoint.files for checkpoint in found} == {
        "run/net-0001.params": ("run/net-0001.params", "run/net-symbol.json", "run/net-0001.states"),
        "run/net-0002.params": ("run/net-0002.params", "run/net-symbol.json"),
    }


@pytest.mark.parametrize("name", ["net-0002.params", "list.params", "sparse.params", "numpy.params"])
def test_every_prefix_is_truncated(files, name):
    for size in range(2, len(files[name])):
        assert registry.inspect(BytesSource(files[name][:size])).truncated, size
    with pytest.raises(Truncated):
        params_file.inspect(BytesSource(files[name][:1]))


def test_the_outline_gives_the_spans_before_the_names_exist(files):
    data = files["gluon.params"]
    spans = params_file.inspect(BytesSource(data)).spans
    assert tuple(params_file.outline(BytesSource(data[: spans[-1].offset]))) == spans
    expected = sorted(value.tobytes() for value in live(files, "gluon.params").values())
    assert sorted(data[span.offset : span.offset + span.length] for span in spans) == expected
    assert not list(params_file.outline(BytesSource(b"PK" + data)))


@pytest.mark.parametrize(("stem", "scalar"), [("classic-rendered", (1,)), ("numpy", ())])
def test_mxnet_loads_what_is_rendered(files, stem, scalar):
    expected = GIVEN | {"scalar": GIVEN["scalar"].reshape(scalar)}
    assert_same_arrays(read(files, f"given/{stem}.params"), expected)
    as_bits = {name: value.view("u2") if value.dtype.name == "bfloat16" else value for name, value in expected.items()}
    assert_same_arrays(live(files, f"given/{stem}.params"), as_bits)


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [("w", "int16", ()), ("w", "complex64", ()), ("w", "int8", (1 << 31,)), ("\0", "int8", ()), ("\udc80", "int8", ())],
)
def test_what_mxnet_cannot_hold_is_refused_unread(name, dtype, shape):
    with pytest.raises(FormatError, match="MXNet cannot hold"):
        registry.renderers()[".params"]([Array(name, dtype, shape, pytest.fail)])


@pytest.mark.parametrize("name", ["net-0002.params", "sparse.params", "numpy.params"])
def test_damage_gives_a_reason(files, name):
    assert_survives_damage(files[name], seed=3, rounds=200)
