import io
import pickle
import zipfile

import numpy as np
import pytest

from ckptfs.adapters import registry
from ckptfs.adapters.arrays import bind, from_numpy
from ckptfs.adapters.layout import Array
from ckptfs.adapters.sources import BytesSource
from ckptfs.errors import FormatError
from tests.adapters.fuzzing import assert_survives_damage
from tests.adapters.reading import Recording, assert_same, layout_of, rendered, saved, unzipped, values_of, zipped

LEGACY = {"_use_new_zipfile_serialization": False}
WAYS = pytest.mark.parametrize(
    "options",
    [{}, LEGACY, {"pickle_protocol": 5}, {**LEGACY, "pickle_protocol": 4}],
    ids=["zip", "old", "zip5", "old4"],
)
DTYPES = (
    "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128 "
    "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
)


@pytest.fixture
def state():
    import torch

    base = torch.arange(1.0, 121.0).reshape(4, 5, 6)
    waves = torch.complex(base, base + 1)
    return {
        **{name: base[0].to(getattr(torch, name)) for name in DTYPES.split()},
        "base": base,
        "tied": base,
        "row": base[2],
        "stepped": base[1:, ::2, 3],
        "permuted": base.permute(2, 0, 1),
        "expanded": base[0, 0].expand(3, 6),
        "windows": base.flatten().unfold(0, 4, 2),
        "scalar": base[1, 1, 1],
        "empty": torch.ones(0, 3),
        "parameter": torch.nn.Parameter(base + 1),
        "conjugate": waves.conj()[1:].mT,
        "negative": torch._neg_view(base),
        "both": torch._neg_view(waves.conj()),
    }


def assert_holds(data, state):
    values = values_of(data)
    assert list(values) == [("", name) for name in state]
    for name, tensor in state.items():
        assert_same(values["", name], tensor)


@WAYS
def test_every_dtype_and_view_has_its_values(state, options):
    assert_holds(saved(state, **options), state)


def test_an_archive_that_was_zipped_again_is_read(state):
    assert_holds(zipped(unzipped(saved(state)), zipfile.ZIP_DEFLATED), state)


def test_a_big_endian_file_reads_as_torch_reads_it():
    import torch

    members = unzipped(saved({"a": torch.arange(6).reshape(2, 3).T, "b": torch.tensor([1 + 2j]).conj()}))
    data = zipped({**members, "archive/byteorder": b"big"})
    assert_holds(data, torch.load(io.BytesIO(data)))


@pytest.mark.filterwarnings("ignore")
def test_sparse_quantized_and_packed_tensors_are_their_components():
    import torch

    eye = torch.eye(2)
    channels = torch.quantize_per_channel(eye, torch.tensor([0.5, 0.25]), torch.tensor([0, 1]), 0, torch.qint8)
    state = {
        "coo": eye.to_sparse(),
        "csr": eye.to_sparse_csr(),
        "q": torch.quantize_per_tensor(eye, 0.5, 3, torch.quint8),
        "c": channels,
        "half": torch.tensor([1 + 2j]).to(torch.complex32),
        "fp4": torch.tensor([7], dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
    }
    assert {name: array.tolist() for (_, name), array in values_of(saved(state)).items()} == {
        "coo.indices": [[0, 1], [0, 1]],
        "coo.values": [1, 1],
        "coo.size": [2, 2],
        "csr.crow_indices": [0, 1, 2],
        "csr.col_indices": [0, 1],
        "csr.values": [1, 1],
        "csr.size": [2, 2],
        "q.int_repr": [[5, 3], [3, 5]],
        "q.scale": 0.5,
        "q.zero_point": 3,
        "c.int_repr": [[2, 0], [1, 5]],
        "c.scale": [0.5, 0.25],
        "c.zero_point": [0, 1],
        "c.axis": 0,
        "half": [[1, 2]],
        "fp4": [7],
    }


def test_subclasses_and_tensors_with_attributes_are_their_values():
    import torch
    from torch.testing._internal.two_tensor import TwoTensor

    tagged, parameter = torch.ones(2), torch.nn.Parameter(torch.ones(3))
    tagged.note = parameter.note = "text"
    state = {"tagged": tagged, "parameter": parameter, "pair": TwoTensor(torch.ones(4), torch.ones(4))}
    sizes = {key: array.sum() for key, array in values_of(saved(state)).items()}
    assert sizes == {("", "tagged"): 2, ("", "parameter"): 3, ("", "pair.a"): 4, ("", "pair.b"): 4}


@pytest.mark.parametrize("protocol", [2, 3, 5])
def test_numpy_arrays_in_the_pickle_are_tensors(protocol):
    large = np.random.default_rng(0).random((30, 40))
    state = {"large": large, "fortran": large.T, "big": large.astype(">f4"), "none": np.ones(0), "b": np.uint8([98])}
    data = saved({**state, "objects": np.array([None])}, pickle_protocol=protocol)
    assert {name: array.tolist() for (_, name), array in values_of(data).items()} == {
        name: array.tolist() for name, array in state.items()
    }
    assert layout_of(data).problem.startswith("'objects' is left out: it is an array of Python objects")


def test_a_tensor_without_values_is_named_in_the_reason():
    import torch

    layout = layout_of(saved({"real": torch.ones(1), "ghost": torch.ones(1, device="meta")}))
    assert [tensor.name for tensor in layout.tensors] == ["real"]
    assert "'ghost' is left out: it is a meta tensor" in layout.problem


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_archive_gives_its_state_dict(tmp_path):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    torch.jit.trace(model.eval(), torch.ones(2, 2)).save(tmp_path / "script.pt")
    assert_holds((tmp_path / "script.pt").read_bytes(), model.state_dict())


@pytest.mark.parametrize("value", [None, 3, "text", {"lr": [0.1]}])
def test_a_file_without_tensors_is_whole(value):
    layout = layout_of(saved(value))
    assert (layout.format, layout.tensors, layout.problem) == ("torch", (), "")


@WAYS
def test_spans_are_storages_and_the_outline_finds_them(state, options):
    data = saved({"model": state}, **options)
    spans = layout_of(data).spans
    assert tuple(registry.outline(BytesSource(data))) == spans
    (span,) = (span for span in spans if span.key == "model/float32")
    assert (data[span.offset : span.offset + span.length], span.width) == (state["base"].numpy().tobytes(), 4)
    later = layout_of(saved({"extra": state["base"] * 2, "model": state}, **options)).spans
    assert {span.key for span in later} == {span.key for span in spans} | {"extra/extra"}


def test_the_outline_gives_each_span_before_its_bytes_are_written():
    import torch

    stream = Recording(saved([torch.ones(100_000) for _ in range(3)]))
    leads = [max(map(sum, stream.reads)) - span.offset for span in registry.outline(stream)]
    assert len(leads) == 3 and max(leads) < 4096


@pytest.mark.parametrize("data", [b"plain text" * 999, pickle.dumps(list(range(9999)), 2)], ids=["text", "pickle"])
def test_other_files_are_left_alone_after_a_few_bytes(data):
    stream = Recording(data)
    assert list(registry.outline(stream)) == []
    assert max(map(sum, stream.reads)) <= 32
    assert layout_of(data).format == ""


@WAYS
def test_every_prefix_is_cut_short(options):
    import torch

    data = saved({"w": torch.ones(3), "array": np.ones(99), "step": 1}, **options)
    assert [length for length in range(4, len(data) + 1) if not layout_of(data[:length]).truncated] == [len(data)]


@pytest.mark.parametrize(
    ("member", "change", "reason"),
    [
        ("data/0", lambda data: data[1:], "missing or has the wrong size"),
        ("byteorder", lambda data: b"middle", "unknown byte order"),
        ("data.pkl", lambda data: data[:-9], "damaged pickle"),
        ("data.pkl", lambda data: data.replace(b"FloatStorage", b"OddStorage"), "unknown storage type"),
        ("data.pkl", lambda data: data.replace(b"K\x07t", b"Nt"), "damaged storage"),
        ("data.pkl", lambda data: data.replace(b"K\x07\x85", b"K\x08\x85"), "outside its storage"),
        ("data.pkl", lambda data: data.replace(b"K\x07\x85", b"J\xff\xff\xff\xff\x85"), "impossible shape"),
        ("data.pkl", lambda data: data.replace(b"K\x07\x85", b"\x88\x85"), "damaged torch._utils"),
        ("data.pkl", lambda data: data.replace(b"K\x01\x85", b")"), "damaged torch._utils._rebuild_tensor_v2"),
    ],
)
def test_a_whole_archive_that_is_damaged_has_a_reason_and_is_not_cut_short(member, change, reason):
    import torch

    members = unzipped(saved({"w": torch.ones(7)}))
    layout = layout_of(zipped({**members, f"archive/{member}": change(members[f"archive/{member}"])}))
    assert reason in layout.problem
    assert not layout.truncated and not layout.tensors


def test_an_exported_program_and_a_wrong_list_of_storages_have_reasons():
    import torch

    file = io.BytesIO()
    torch.export.save(torch.export.export(torch.nn.Linear(1, 1), (torch.ones(1),)), file)
    assert "without a data.pkl" in layout_of(file.getvalue()).problem
    data = saved(None, **LEGACY).removesuffix(pickle.dumps([], 2)) + pickle.dumps(["1"], 2)
    assert "list of storages" in layout_of(data).problem


@WAYS
def test_damage_is_survived(options):
    import torch

    waves = torch.tensor([[1j, 2]])
    model = {"a": waves.conj().T, "b": torch.eye(2).to_sparse(), "c": torch.ones(2, dtype=torch.uint16)}
    state = {"model": model, "net": torch.nn.ReLU(), "array": np.ones(40), "loss": np.float32(1), "step": waves[0, 0]}
    assert_survives_damage(saved(state, **options), seed=1)


def test_a_rendered_file_loads_safely_and_by_mmap(state, tmp_path):
    import torch

    source = BytesSource(saved(state))
    data = rendered(".pt", [bind(tensor, lambda _: source) for tensor in registry.inspect(source).tensors])
    (tmp_path / "model.pt").write_bytes(data)
    for mmap in (False, True):
        assert_holds(saved(torch.load(tmp_path / "model.pt", weights_only=True, mmap=mmap)), state)
    assert_holds(data, state)
    assert tuple(registry.outline(BytesSource(data))) == layout_of(data).spans
    assert all(layout_of(data[:length]).truncated for length in range(4, 200))


@pytest.mark.parametrize("suffix", [".pt", ".safetensors", ".npz"])
def test_rendering_opens_no_array_and_refuses_a_repeated_name(suffix):
    huge = Array("huge", "float32", (1 << 32,), open=None)
    assert 0 < registry.renderers()[suffix]([huge]).size - (1 << 34) < 2000
    with pytest.raises(FormatError, match="2 tensors are named 'huge'"):
        registry.renderers()[suffix]([huge, huge])


def test_two_saves_into_one_file_are_two_groups():
    import torch

    first = saved({"w": torch.ones(1)})
    values = values_of(first + saved({"w": torch.zeros(1)}))
    assert {key: array.item() for key, array in values.items()} == {("0", "w"): 1, (str(len(first)), "w"): 0}


def test_strings_cannot_be_rendered():
    with pytest.raises(FormatError, match="torch has no dtype S1"):
        rendered(".pt", [from_numpy("keys", np.array([b"a"]))])
