import json
import struct

import numpy as np
import pytest

from ckptfs.adapters import registry
from ckptfs.adapters.arrays import from_numpy
from ckptfs.adapters.huggingface import safetensors_file
from ckptfs.adapters.sources import BytesSource
from ckptfs.errors import FormatError
from tests.adapters.fuzzing import assert_survives_damage
from tests.adapters.reading import assert_same, layout_of, rendered, values_of

DTYPES = "bool uint8 int16 uint32 int64 float16 bfloat16 float32 float64 complex64 float8_e4m3fn float8_e5m2"


@pytest.fixture
def state():
    import torch

    typed = {name: torch.arange(3).to(getattr(torch, name)) for name in DTYPES.split()}
    return {**typed, "": torch.tensor(1.0), "..": torch.ones(0, 2), "a/b\n\u00e9": torch.ones(2, 2)}


@pytest.fixture
def data(state):
    from safetensors.torch import save

    return save(state, {"global_step": "12", "format": "pt"})


def file_with(header, size):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(size)


def entry(start=0, stop=4, dtype="F32", shape=(1,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def test_tensors_spans_and_metadata_are_read(state, data):
    values, layout = values_of(data), layout_of(data)
    assert len(values) == len(state)
    for name, tensor in state.items():
        assert_same(values["", name], tensor)
    assert layout.metadata == {"global_step": "12", "format": "pt", "step": 12}
    assert tuple(registry.outline(BytesSource(data[: layout.spans[0].offset]))) == layout.spans
    assert sum(span.length for span in layout.spans) == len(data) - layout.spans[0].offset


def test_packed_floats_are_their_bytes():
    assert values_of(file_with({"a": entry(0, 6, "F4", (3, 4))}, 6))["", "a"].shape == (3, 2)


def test_every_prefix_is_cut_short_and_damage_is_survived(data):
    assert all(layout_of(data[:length]).truncated for length in range(9, len(data)))
    assert_survives_damage(data, seed=2)


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        (struct.pack("<Q", 1 << 30) + b'{"', "more than 256 MiB"),
        (file_with(b'{"a"', 0), "damaged header"),
        (file_with(b'{"\xff":1}', 0), "damaged header"),
        (file_with(b'{"a":' + b"[" * 99_999, 0), "damaged header"),
        (file_with({"a": {"dtype": "F32"}}, 4), "damaged header"),
        (file_with({"__metadata__": {"a": 1}}, 0), "damaged header"),
        (file_with({"a": entry(dtype="F33")}, 4), "unknown dtype"),
        (file_with({"a": entry(shape=(-1,))}, 4), "impossible shape"),
        (file_with({"a": entry(0, 0, shape=(0, 1 << 50, 1 << 50))}, 0), "impossible shape"),
        (file_with({"a": entry(shape=(2,))}, 4), "does not fit its shape"),
        (file_with({"a": entry(), "b": entry()}, 4), "overlaps"),
        (file_with({"a": entry(4, 8)}, 8), "gap"),
        (file_with({"a": entry()}, 5), "1 bytes after"),
        (file_with(dict.fromkeys("abc", entry()), 4), "more than 2 tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_has_a_reason(file, reason, monkeypatch):
    monkeypatch.setattr(safetensors_file, "MAX_TENSORS", 2)
    layout = layout_of(file)
    assert reason in layout.problem
    assert not layout.truncated and not layout.tensors


def test_a_rendered_file_loads(state, data, tmp_path):
    from safetensors.torch import load_file

    values = {name: values_of(data)["", name] for name in state}
    (tmp_path / "file").write_bytes(rendered(".safetensors", [from_numpy(*item) for item in values.items()]))
    loaded = load_file(tmp_path / "file")
    for name, array in values.items():
        assert_same(array, loaded[name])


@pytest.mark.parametrize(("name", "dtype"), [("a", "complex128"), ("a", "S2"), ("__metadata__", "int8")])
def test_what_the_format_cannot_hold_is_refused(name, dtype):
    with pytest.raises(FormatError, match="safetensors"):
        rendered(".safetensors", [from_numpy(name, np.zeros(1, dtype))])


@pytest.mark.parametrize(
    ("text", "metrics"), [('{"loss": 0.5, "norm": Infinity}', {"loss": 0.5, "norm": float("inf")}), ("good", "good")]
)
def test_metrics_in_the_header_are_read_as_json(text, metrics):
    from safetensors.numpy import save

    assert layout_of(save({"w": np.zeros(1)}, {"metrics": text})).metadata == {"metrics": metrics}
