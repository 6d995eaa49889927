import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from ckptfs.adapters import registry
from ckptfs.adapters.arrays import bind
from ckptfs.adapters.sources import BytesSource
from ckptfs.errors import FormatError
from tests.adapters.fuzzing import assert_survives_damage, damaged_copies
from tests.adapters.gathering import assert_same_arrays, files_under, gathered, member_of, members_of, values_of
from tests.adapters.reading import layout_of

GRID = np.arange(35, dtype="float32").reshape(5, 7)
INDEX, FIRST, SECOND = "step/.metadata", "step/__0_0.distcp", "step/__1_0.distcp"

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dcp")
    script, environment = Path(__file__).with_name("dcp_writer.py"), {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([sys.executable, script, rank, directory], env=environment) for rank in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return files_under(directory)


@pytest.fixture
def files(written):
    return {name: data for name, data in written.items() if name.startswith("step/")}


def test_sharded_tensors_are_shown_whole(files):
    (checkpoint,) = gathered(files)
    assert (checkpoint.path, checkpoint.format, checkpoint.files) == ("step", "dcp", (INDEX, FIRST, SECOND))
    assert (checkpoint.problem, checkpoint.incomplete, checkpoint.metadata["step"]) == ("", "", 40)
    model = {"net.rows": GRID, "net.columns": GRID.astype(ml_dtypes.bfloat16), "net.uneven": GRID[:1]}
    model |= {"net.replicated": GRID, "net.count": np.array(3)}
    assert_same_arrays(values_of(checkpoint, files, "model"), model)
    assert_same_arrays(values_of(checkpoint, files, "optimizer"), {"state.net.rows.exp_avg": GRID * 2})


def test_one_rank_that_saves_its_own_shards_is_not_the_model(written):
    assert {tensor.group for tensor in layout_of(written["rank1.pt"]).tensors} == {"local_shards"}


def test_a_rank_file_has_spans_that_its_outline_finds(files):
    layout = layout_of(files[FIRST])
    assert layout.format == "distcp"
    assert len({span.key for span in layout.spans}) == len(layout.spans) > 3
    assert tuple(registry.outline(BytesSource(files[FIRST]))) == layout.spans


@pytest.mark.parametrize("name", [INDEX, SECOND])
def test_a_missing_or_cut_file_makes_it_incomplete(files, name):
    (cut,) = gathered({**files, name: files[name][:-30]})
    del files[name]
    (missing,) = gathered(files)
    assert cut.incomplete.startswith(f"{name} is cut short") and missing.incomplete == f"{name} is missing"
    assert cut.tensors == missing.tensors == ()


def test_chunks_that_are_not_what_the_metadata_says_are_left_out(files):
    (checkpoint,) = gathered({**files, SECOND: bytes(len(files[SECOND]))})
    assert "not where .metadata says" in checkpoint.problem
    assert "net.rows" not in {tensor.name for tensor in checkpoint.tensors}


@pytest.mark.parametrize("threads", [1, 3])
def test_one_process_with_a_wrapper_key_and_a_file_for_each_item(tmp_path, threads):
    import torch
    import torch.distributed.checkpoint as dcp

    state = {"app": {"model": {"w": torch.from_numpy(GRID).T}, "optim": {"m": torch.ones(1)}, "step": 5}}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path, thread_count=threads))
    files = files_under(tmp_path)
    (checkpoint,) = gathered(files)
    assert (checkpoint.path, checkpoint.metadata) == ("", {"step": 5})
    assert_same_arrays(values_of(checkpoint, files, "model"), {"w": GRID.T})
    assert list(values_of(checkpoint, files, "optimizer")) == ["m"]


def test_damage_is_survived(files):
    assert_survives_damage(files[INDEX], seed=4, rounds=150)
    assert_survives_damage(files[SECOND], seed=5, rounds=100)
    members = members_of(files)
    for copy in damaged_copies(files[INDEX], seed=6, rounds=500):
        for checkpoint in registry.gather({**members, INDEX: member_of(copy)}):
            for tensor in checkpoint.tensors:
                with suppress(FormatError):
                    bind(tensor, lambda name: members[name].open()).open().read(0, 1000)
