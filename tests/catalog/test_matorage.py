import hashlib
import io
import json
import random

import numpy as np
import pytest

from ckptfs.adapters.containers.hdf5 import filters
from ckptfs.catalog.escapes import escape
from ckptfs.catalog.matorage_buckets import arrange, is_matorage
from ckptfs.catalog.matorage_layers import origin
from ckptfs.errors import FormatError, Unavailable
from ckptfs.store.log.entries import File, find, walk
from tests import matorage_buckets as real
from tests.catalog.memory_runs import Runs, saved

matorage_buckets, matorage_tensorflow_buckets = real.matorage_buckets, real.matorage_tensorflow_buckets
pytestmark = pytest.mark.xdist_group("matorage")


def objects(server, bucket):
    client = server.client
    keys = [item.object_name for item in client.list_objects(bucket, recursive=True)]
    return {key: client.get_object(bucket, key).data for key in keys}


def arranged(files):
    runs = Runs(files)
    assert is_matorage(runs.tree)
    runs.external, runs.tree = runs.tree, arrange(runs.tree, runs)
    return runs


def imitation(saves, name="net", additional=None, layers=("w",)):
    """A model bucket's objects, for more cases than the real writer has time for."""
    index = {hashlib.md5(json.dumps(each).encode()).hexdigest(): each for each in saves}
    record = {"model_name": name, "additional": additional or {}, "compressor": {}, "model": index}
    files = {f"{folder}/{layer}": saved(".h5", model=[at]) for at, folder in enumerate(index) for layer in layers}
    return {**files, "metadata.json": json.dumps(record).encode()}


def assert_shows(runs, written):
    assert {step.name for step in runs.models.steps(runs.tree, written.model)} == set(written.steps)
    directory = "layers" if written.group == "model" else "optimizer"
    for step, tensors in written.steps.items():
        path = f"{written.model}/{step}"
        index = runs.index(path)
        assert (index["complete"], index["problems"], runs.groups(path)) == (True, {}, [directory])
        assert {each["name"] for each in index["tensors"]} == set(tensors)
        for name, live in tensors.items():
            shown = runs.array(f"{path}/{directory}/{escape(name)}.npy")
            np.testing.assert_array_equal(shown, live, strict=True)


@pytest.mark.parametrize("label", ["model", "epochs", "optimizer", "zlib", "bzip2", "blosc", "lzo"])
def test_each_layer_equals_the_live_torch_tensor(server, matorage_buckets, label):
    """A PyTables that was built without LZO, as its wheels are, writes zlib when asked for it."""
    written = matorage_buckets[label]
    assert_shows(arranged(objects(server, written.bucket)), written)


def test_each_layer_equals_the_live_tensorflow_tensor(server, matorage_tensorflow_buckets):
    for written in matorage_tensorflow_buckets.values():
        assert_shows(arranged(objects(server, written.bucket)), written)


def test_a_step_is_one_file_too_and_each_file_leads_back_to_its_key(server, matorage_buckets):
    written = matorage_buckets["model"]
    runs = arranged(objects(server, written.bucket))
    assert runs.layouts_read == 0
    assert runs.node(f"{written.model}/latest").target == runs.node(f"{written.model}/epoch:1,step:200").target == "200"
    whole = np.load(io.BytesIO(runs.read(f"{written.model}/100/model.npz")))
    np.testing.assert_equal(dict(whole), written.steps["100"])
    for name, file in runs.models.step(runs.tree, written.model, 100).files.items():
        save, layer = origin(name)
        assert save == ("ad44168f1343bc77b4d9ad6f1fef50b6",)
        assert find(runs.external, save + layer) is file


def test_a_directory_of_buckets_shows_each(matorage_buckets):
    nas = matorage_buckets["nas-1"].nas
    runs = arranged({str(path.relative_to(nas)): path.read_bytes() for path in nas.rglob("*") if path.is_file()})
    assert runs.steps() == ["net@v:1/7", "net@v:2/7"]
    for label in ("nas-1", "nas-2"):
        assert_shows(runs, matorage_buckets[label])


def test_buckets_whose_names_read_alike_stay_apart():
    buckets = {"model" + "a" * 32: {"v": 1}, "model" + "b" * 32: {"v": "1"}}
    files = {f"{at}/{key}": data for at, it in buckets.items() for key, data in imitation([{}], "n", it).items()}
    assert arranged(files).steps() == ["n@v:1~aaaaaaaa/default", "n@v:1~bbbbbbbb/default"]


@pytest.mark.parametrize(
    ("saves", "names"),
    [
        ([{"epoch": 9}, {"epoch": 10}], ["9", "10"]),
        ([{"epoch": 1}, {"step": 1}], ["epoch:1", "1"]),
        ([{"step": 5, "tag": "best"}, {"step": 5}], ["step:5,tag:best", "5"]),
        ([{"epoch": 0, "step": 9}, {"epoch": 1, "step": 2}], ["epoch:0,step:9", "epoch:1,step:2"]),
        ([{"step": 1}, {"step": 2, "k": 1}, {"step": 2, "k": 2}], ["step:1", "k:1,step:2", "k:2,step:2"]),
        ([{"tag": "a-step5"}, {"tag": "b-step5"}, {"tag": "x.tmp"}], ["tag:a-step:5", "tag:b-step:5", "tag:x.tmp~"]),
    ],
)
def test_saves_stay_apart_and_the_last_is_latest(saves, names):
    runs = arranged(imitation(saves))
    assert [runs.array(f"net/{name}/layers/w.npy")[0] for name in names] == list(range(len(saves)))
    assert runs.node("net/latest").target == names[-1]


def test_any_text_is_a_safe_name_and_hides_nothing():
    rng = random.Random(0)
    words = ["..", "/", "\0", "\x1b", "\ud800", "é" * 130, "step", "3", "-", ".tmp", ".part", ".pt", "latest", "%2F"]
    words += ["layers", "_", "=", "tmp12345678", "001-of-002", "model", ".h5", "-0003.params", "index.json"]

    def text():
        return "".join(rng.choices(words, k=rng.randrange(4)))

    for _ in range(60):
        saves = {json.dumps({rng.choice(["step", text()]): rng.choice([3, 20240101, text()])}) for _ in range(4)}
        layers = {text().replace("/", "").replace("\ud800", "") or "w" for _ in range(3)}
        runs = arranged(imitation(map(json.loads, sorted(saves)), text(), {text(): text()}, layers))
        (model,) = runs.models.names(runs.tree)
        steps = runs.models.steps(runs.tree, model)
        assert [set(step.arrays()) for step in steps] == [layers] * len(saves)
        for name in (model, *runs.ls(model)):
            assert name.isprintable() and "/" not in name and name[0] != "." and len(name.encode()) <= 255


@pytest.mark.parametrize(
    "record",
    [
        b"",
        b"\xff",
        b'{"model_name": "ne',
        b"[]",
        b"[" * 100_000,
        b'{"model": {}, "model_name": "net"}',
        b'{"model": {"a": 1}, "model_name": "net", "additional": {}, "compressor": {}}',
    ],
    ids=range(7),
)
def test_other_metadata_changes_nothing(record):
    runs = arranged({**imitation([{}]), "metadata.json": record})
    assert runs.tree is runs.external


def test_an_outage_is_not_taken_for_other_metadata():
    runs = Runs(imitation([{}]))
    runs.failures[runs.tree.children["metadata.json"].content.id] = Unavailable("no answer")
    with pytest.raises(Unavailable):
        arrange(runs.tree, runs)


def test_other_buckets_are_told_by_their_names():
    assert not is_matorage(Runs({"metadata.json": b"{}", "gpt2/1/model.pt": b""}).tree)
    assert not is_matorage(Runs({"100/model.pt": b""}).tree)


def test_other_objects_stay_and_an_unfinished_save_is_incomplete():
    files = imitation([{"step": 1}, {"step": 2}], layers="ab")
    last = list(files)[3]
    runs = arranged({**files, last: files[last][:-4], "f" * 32 + "/a": files[last], "net/best.pt": saved()})
    assert runs.steps() == ["net/best", "net_/1", "net_/2", "net_/unlisted:" + "f" * 32]
    assert sum(isinstance(entry, File) for _, entry in walk(runs.tree)) == len(files) + 3
    assert runs.node("net_/latest").target == "1"
    assert runs.index("net_/2")["incomplete"][0].startswith("'b': is cut short")
    assert "model.pt" not in runs.ls("net_/2")
    assert runs.index("net_/unlisted:" + "f" * 32)["incomplete"] == ["metadata.json does not list this save"]


@pytest.mark.parametrize(("attribute", "dtype"), [("PYTABLES_FORMAT_VERSION", bool), ("other", np.uint8)])
def test_a_byte_of_bits_is_a_bool_only_from_pytables(attribute, dtype):
    import h5py

    files, image, mask = imitation([{}]), io.BytesIO(), np.array([1, 0, 1], dtype)
    with h5py.File(image, "w") as file:
        file.attrs[attribute] = np.bytes_("2.1")
        dataset = h5py.h5d.create(file.id, b"model", h5py.h5t.STD_B8LE, h5py.h5s.create_simple((3,)))
        dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, mask, h5py.h5t.STD_B8LE)
    runs = arranged({**files, next(iter(files)): image.getvalue()})
    np.testing.assert_array_equal(runs.array("net/default/layers/w.npy"), mask, strict=True)


def test_blosc_and_lzo_chunks_decode_and_damage_is_an_error():
    import blosc
    import lzallright

    plain = np.arange(5000).tobytes()
    for number, chunk in {32001: blosc.compress(plain), 305: lzallright.LZOCompressor().compress(plain)}.items():
        decode = filters.FILTERS[number]
        assert decode(chunk, len(plain), 8) == plain
        for damaged in (b"", chunk[:10], chunk[:-5], b"\xff" * 2 + chunk[2:20]):
            with pytest.raises(FormatError):
                decode(damaged, len(plain), 8)
    with pytest.raises(FormatError):
        filters.FILTERS[32001](blosc.compress(plain), 100, 8)
