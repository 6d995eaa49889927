import collections
import json
import multiprocessing
import pickle
import random
import subprocess
import sys
import types
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ckptfs
from ckptfs.errors import FormatError, NotFound, UsageError
from ckptfs.operations.pruning import set_pin
from tests.api.inspecting import assert_same, download, fetched, head, step_of
from tests.servers import REPOSITORY

KEYS = st.text(max_size=3) | st.integers() | st.none() | st.tuples(st.integers(), st.text(max_size=2))
DTYPES = st.sampled_from(["bool", "int8", "uint64", "float16", "float64", "complex64", "complex128", "S3"])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.complex_numbers()
LEAVES |= arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
TREES = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner), max_leaves=12
)


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), database=None)
@given(TREES)
def test_any_tree_comes_back_as_it_was(run, tree):
    run.save(1, state=tree)
    assert_same(run.read("state"), tree)


def test_unusual_values_come_back(run):
    tied = np.arange(6).reshape(2, 3).T
    state = {
        "a.b": tied,
        "a": {"b": np.ones(2, ml_dtypes.bfloat16), "again": tied},
        "__metadata__": np.float32(1.5),
        "\ud800/..": np.array(["text", "é"]),
        "counts": collections.Counter({3: 1}),
        "recent": collections.deque([1], 5),
        "seen": {1, (2, 3)},
    }
    run.save(1, state=state)
    found = run.read("state")
    assert_same(found, state)
    assert found["a.b"] is found["a"]["again"]


def test_big_endian_arrays_keep_their_values(run):
    run.save(1, state={"x": np.arange(3, dtype=">i4")})
    assert run.read("state")["x"].tolist() == [0, 1, 2]


def test_a_dict_is_restored_in_place(run):
    run.save(1, state={"w": np.arange(4.0), "epoch": 3, "history": [0.5, 0.4], "nested": {7: (np.ones(2), "x")}})
    weights, history, inner = np.zeros(4), [], np.zeros(2)
    state = {"w": weights, "epoch": 0, "history": history, "nested": {7: (inner, "")}}
    assert run.load(state=state) == 1
    assert (weights.tolist(), history, inner.tolist()) == ([0, 1, 2, 3], [0.5, 0.4], [1, 1])
    assert (state["epoch"], state["nested"][7][1]) == (3, "x")


class Progress(NamedTuple):
    params: dict
    steps: int


class Learner:
    def __init__(self, size, steps):
        self.state = Progress({"w": np.full((size, 2), steps)}, steps)

    def save(self):
        return self.state

    def restore(self, state):
        self.state = state


def test_objects_with_save_and_restore_get_their_own_named_tuples(run):
    run.save(1, learner=Learner(5, 7))
    run.load(learner=(learner := Learner(1, 0)))
    assert_same(learner.state, Learner(5, 7).state)


def test_random_generators_continue(run):
    def make():
        return {"python": random.Random(), "new": np.random.default_rng(), "old": np.random.RandomState()}

    before, after = make(), make()
    run.save(1, rng=before)
    run.load(rng=after)
    assert [each.random() for each in after.values()] == [each.random() for each in before.values()]


def test_a_value_that_needs_a_pickle_is_refused_by_its_path(run):
    loop = []
    loop.append(loop)
    for bad in (object(), np.array([None]), print, loop, np.ma.array([1])):
        with pytest.raises(UsageError, match=r"cannot save 'state\.deep\.0"):
            run.save(1, state={"deep": [bad]})
    assert head(run).number == 0


def test_a_failed_check_changes_nothing(run):
    run.save(1, a={"x": np.ones(2)}, b={"y": np.ones(3)})
    a = {"x": np.zeros(2)}
    with pytest.raises(UsageError, match=r"'b.y' has the shape \(4,\) here, and \(3,\)"):
        run.load(a=a, b={"y": np.zeros(4)})
    with pytest.raises(UsageError, match=r"'b.y' is int64 here"):
        run.load(a=a, b={"y": np.zeros(3, np.int64)})
    with pytest.raises(NotFound, match=r"lacks 'b.z'"):
        run.load(a=a, b={"z": np.zeros(3)})
    with pytest.raises(NotFound, match="has no 'c': it has 'a', 'b'"):
        run.load(a=a, c={})
    with pytest.raises(UsageError, match="use read"):
        run.load(a=a, b=3)
    assert not a["x"].any()


def test_steps_and_their_metadata(run):
    assert run.steps() == []
    for step in (100, 9, 20250101):  # the last looks like a date
        run.save(step, state={"n": step}, metadata={"epoch": step // 100, "loss": np.float32(0.5), "tags": ("a",)})
    assert run.steps() == [9, 100, 20250101]
    assert (run.steps(epoch=1), run.steps(epoch=1, tags=("b",)), run.steps(other=None)) == ([100], [], [])
    assert run.metadata(9) == {"epoch": 0, "loss": 0.5, "tags": ["a"]}
    assert run.read("state") == {"n": 20250101}
    with pytest.raises(NotFound, match=r"no step 5\. The steps there are: 9, 100, 20250101"):
        run.load(5, state={})


def test_a_step_is_replaced_whole_in_one_commit_unless_it_is_pinned(run, natively):
    natively(lambda directory: np.savez(directory / "step-1.npz", old=np.ones(1)))
    run.save(1, first={"x": np.ones(1)}, second={"x": np.ones(1)})
    before = head(run).number
    run.save(1, model={"x": np.zeros(1)})
    assert head(run).number == before + 1
    assert sorted(step_of(run, 1).files) == ["ckptfs-metadata.json", "ckptfs-objects.json", "model.safetensors"]
    set_pin(run.connection.saver.store, run.connection.models, "m", 1, True)
    with pytest.raises(UsageError, match="pinned"):
        run.save(1, model={"x": np.ones(1)})
    assert run.tensor("x", 1) == 0


def test_an_incomplete_step_is_not_listed_or_loaded(run, natively):
    run.save(1, model={"x": np.ones(1)})
    natively(lambda directory: (directory / "step-2.safetensors").write_bytes(b""))
    assert (run.steps(), run.load(model={})) == ([1], 1)
    with pytest.raises(FormatError, match="m/2 is incomplete"):
        run.load(2, model={})


def test_some_rows_of_a_tensor_fetch_only_their_chunks(run, machine):
    big = np.random.default_rng(0).random((24_000, 128))
    run.save(1, weights={"big": big, "scalar": np.array(1)})
    cold = machine()
    assert_same(cold.tensor("big", rows=slice(9000, 9010)), big[9000:9010])
    assert fetched(cold) < big.nbytes / 5
    assert_same(cold.tensor("big", rows=slice(None, None, -23_000)), big[::-23_000])
    assert fetched(cold) < big.nbytes / 2
    for rows in (slice(-3, None), slice(20, 3, -4), slice(5, 5), slice(1, 9, 3)):
        assert_same(run.tensor("big", 1, rows=rows, group="weights"), big[rows])
    with pytest.raises(NotFound, match="the nearest is 'big'"):
        run.tensor("bug")
    with pytest.raises(UsageError, match="rows must be a slice"):
        run.tensor("scalar", rows=slice(1))


@pytest.mark.parametrize(
    "call",
    [
        lambda run, store: run.save(-1, x={}),
        lambda run, store: run.save(1.0, x={}),
        lambda run, store: run.save(1),
        lambda run, store: run.save(1, **{"../x": {}}),
        lambda run, store: run.save(1, x={}, metadata={"a": object()}),
        lambda run, store: ckptfs.open(store, "a/../b"),
        lambda run, store: ckptfs.open(store, ""),
        lambda run, store: ckptfs.open(store, "a/step-3"),
        lambda run, store: ckptfs.open(store, "a", cache_size="2G"),
        lambda run, store: ckptfs.open("", "a"),
    ],
)
def test_bad_arguments_are_refused(run, store, call):
    with pytest.raises(UsageError):
        call(run, store)


def test_a_run_works_in_a_forked_and_in_a_pickled_copy(run):
    big = np.arange(3_000_000.0)
    run.save(1, model={"x": big})
    run.tensor("x")
    child = multiprocessing.get_context("fork").Process(target=lambda: run.save(2, model={"x": run.tensor("x") + 1}))
    child.start()
    child.join(60)
    child.kill()
    assert_same(pickle.loads(pickle.dumps(run)).tensor("x", 2), big + 1)


def test_the_mount_and_the_api_see_each_other(server, url, mount):
    from safetensors.numpy import load_file

    run, mounted = ckptfs.open(url, "team/m", endpoint_url=server.endpoint), mount()
    state = {"model": {"fc.weight": np.ones((2, 3))}, "optimizer": {"moment": np.zeros(2)}}
    run.save(7, **state, metadata={"epoch": 3, "metrics": {"loss": 0.25}})
    index = mounted.index("team/m/7")
    assert (index["complete"], index["problems"]) == (True, {})
    assert index["metadata"] == {"step": 7, "epoch": 3, "metrics": {"loss": 0.25}}
    assert [each["file"] for each in index["tensors"]] == ["layers/fc.weight.npy", "optimizer/moment.npy"]
    assert_same(load_file(mounted.latest("team/m") / "model.safetensors"), state["model"])
    np.savez(mounted.runs / "team/m/step-8.npz", w=np.arange(3))
    through = ckptfs.open(mounted.path, "team/m")
    assert (through.steps(), through.tensor("w").tolist()) == ([7, 8], [0, 1, 2])
    with pytest.raises(UsageError, match="is a mountpoint"):
        through.save(9, **state)
    with pytest.raises(UsageError, match="inside the mount"):
        ckptfs.open(mounted.runs, "m")


MXNET_JOB = """
import json, sys, mxnet as mx
symbol, args, auxes = mx.model.load_checkpoint(sys.argv[1] + "/model", 3)
bound = symbol.bind(mx.cpu(), {**args, "data": mx.nd.ones((1, 2))}, aux_states=auxes)
print(json.dumps(bound.forward()[0].asnumpy().tolist()))
mx.model.save_checkpoint(sys.argv[2] + "/net", 4, symbol, args, auxes)
"""


def test_mxnet_loads_what_is_saved_without_it_and_the_other_way(run, natively, tmp_path):
    names = ["data", "gamma", "beta", "mean", "var"]
    nodes = [{"op": "null", "name": name, "inputs": []} for name in names]
    attributes = {"eps": "0.0", "fix_gamma": "False"}
    nodes.append({"op": "BatchNorm", "name": "bn", "attrs": attributes, "inputs": [[at, 0, 0] for at in range(5)]})
    graph = {
        "nodes": nodes,
        "arg_nodes": [0, 1, 2, 3, 4],
        "heads": [[5, 0, 0]],
        "attrs": {"mxnet_version": ["int", 10901]},
    }
    args = {"gamma": np.float32([2, 4]), "beta": np.float32([0, 1])}
    auxes = {"mean": np.float32([0, 0]), "var": np.float32([4, 4])}
    run.save_mxnet(3, json.dumps(graph), args, auxes, metadata={"accuracy": 0.9})
    assert_same(tuple(run.load_mxnet(3)), (json.dumps(graph), args, auxes))
    assert run.metadata() == {"epoch": 3, "accuracy": 0.9}

    def job(directory):
        command = [REPOSITORY / ".venv-mxnet/bin/python", "-c", MXNET_JOB, download(run, "m/step-3", tmp_path / "3")]
        assert np.allclose(json.loads(subprocess.check_output([*command, directory])), [[1, 3]], atol=1e-3)

    natively(job)
    symbol, *params = run.load_mxnet()
    assert (run.steps(), json.loads(symbol)["nodes"][-1]["op"]) == ([3, 4], "BatchNorm")
    assert_same(params, [args, auxes])


def test_no_framework_is_imported(store):
    script = f"""
import sys, ckptfs
assert "numpy" not in sys.modules
with ckptfs.Checkpointer(ckptfs.open({str(store)!r}, "m"), state=[1]) as checkpoints:
    checkpoints.save(1, force=True)
checkpoints.run.load(state=[])
print(sorted({{"torch", "tensorflow", "keras", "fsspec", "pyfuse3"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_one_array_under_two_names_takes_one_value_or_is_refused(run):
    run.save(1, now=np.ones(2), best={"w": np.ones(2)})
    run.save(2, now=np.full(2, 2.0), best={"w": np.ones(2)})
    shared = np.zeros(2)
    with pytest.raises(UsageError, match=r"'now' and 'best\.w' are one tensor here"):
        run.load(2, now=shared, best={"w": shared})
    assert shared.tolist() == [0, 0]
    run.load(1, now=shared, best={"w": shared})
    assert shared.tolist() == [1, 1]


@pytest.mark.parametrize("view", [np.ndarray.view, np.transpose, np.flipud, lambda whole: whole[1:, 1], "torch"])
def test_views_of_one_memory_load_only_if_they_agree(run, view):
    import torch

    view = torch.from_numpy if view == "torch" else view
    values, live = np.arange(9.0).reshape(3, 3), np.zeros((3, 3))
    run.save(1, whole=values, part=view(values))
    run.save(2, whole=values, part=view(values + 1))
    run.load(1, whole=live, part=view(live))
    assert np.array_equal(live, values)
    with pytest.raises(UsageError, match="differ in the checkpoint"):
        run.load(2, whole=live, part=view(live))


def test_objects_in_any_container_are_restored_in_place(run):
    def holders(seed):
        first, second, third = (random.Random(seed + at) for at in range(3))
        nested = {"pool": collections.deque([first], 5), "fixed": types.MappingProxyType({"rng": second})}
        objects = {"nested": nested, "pair": (third,), "replay": collections.deque([seed], 3), "seen": {seed}}
        return objects, [first, second, third]

    (saved, theirs), (live, ours) = holders(1), holders(7)
    run.save(1, **saved)
    run.load(**live)
    assert [each.random() for each in ours] == [each.random() for each in theirs]
    assert (live["nested"]["pool"][0], list(live["replay"]), live["seen"]) == (ours[0], [1], {1})


def test_a_tensor_that_safetensors_holds_as_bytes_is_read_in_its_own_dtype(run):
    weights = {"z": np.array([1j, 2, 3]), "words": np.array(["ab"]), "bytes": np.ones(2, np.uint8)}
    run.save(1, net=weights)
    assert_same({name: run.tensor(name) for name in weights}, weights)
    assert_same(run.tensor("z", rows=slice(1, 3)), weights["z"][1:])
