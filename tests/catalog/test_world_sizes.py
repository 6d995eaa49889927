"""Megatron, NeMo and verl need GPUs, so these steps are laid out as their sources do it."""

import argparse

import pytest

from tests.catalog.memory_runs import Runs, saved, torch_saved

PT = saved()
TRACKER = "m/latest_checkpointed_iteration.txt"


def only_step(runs):
    (step,) = runs.models.steps(runs.tree, "m")
    return step


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    import torch
    import torch.distributed.checkpoint as dcp

    directory = tmp_path_factory.mktemp("shards")
    with pytest.warns(UserWarning, match="torch.distributed is"):
        dcp.save({"w": torch.ones(2)}, checkpoint_id=directory, no_dist=True)
    return {name: (directory / name).read_bytes() for name in ("__0_0.distcp", ".metadata")}


@pytest.mark.parametrize("directory", ["m/iter_0000100", "m/gpt-step=100/weights"])
def test_megatrons_first_save_is_complete_only_with_its_last_file(shards, directory):
    runs = Runs()
    for name, data in [("common.pt", PT), *shards.items(), ("metadata.json", b"")]:
        runs.put(f"{directory}/{name}", data)
        assert not only_step(runs).complete
    runs.put(f"{directory}/metadata.json", b'{"sharded_backend": "torch_dist"}')
    assert only_step(runs).complete
    assert only_step(runs).is_marked == ("iter" in directory)


def test_a_common_pt_of_another_writer_is_a_whole_step():
    assert only_step(Runs({"m/step-1/common.pt": PT})).complete


def test_megatron_needs_a_file_of_each_rank_and_is_loaded_from_a_parent_that_names_the_step():
    args = argparse.Namespace(tensor_model_parallel_size=2, pipeline_model_parallel_size=2)
    runs = Runs({TRACKER: b"50"})
    for rank in "00_000", "01_000", "00_001", "01_001":
        assert runs.node("m/latest") is None
        runs.put(f"m/iter_0000100/mp_rank_{rank}/model_optim_rng.pt", torch_saved({"args": args, "iteration": 100}))
    assert only_step(runs).is_marked
    assert runs.latest("m") == "../models/m/100/resume"
    assert runs.ls("m/100/resume") == ["iter_0000100", "latest_checkpointed_iteration.txt"]
    assert runs.read("m/100/resume/latest_checkpointed_iteration.txt") == b"100"
    assert runs.node("m/100/resume/iter_0000100").target == "../../../../runs/m/iter_0000100"
    runs.put(TRACKER, b"\xef\xbb\xbf100\r\n")
    assert runs.latest("m") == "m"


def test_megatrons_release_is_a_step():
    assert Runs({"m/release/mp_rank_00/model_optim_rng.pt": PT, TRACKER: b"release"}).latest("m") == "m"


def test_the_pointer_decides_where_megatrons_files_record_no_world_size():
    runs = Runs({"m/iter_0000100/mp_rank_00/model_optim_rng.pt": PT, TRACKER: b"50"})
    assert "does not name this step yet" in only_step(runs).incomplete[0]
    runs.put(TRACKER, b"100")
    assert only_step(runs).complete and only_step(runs).is_marked


@pytest.mark.parametrize(("parts", "names"), [(2, ["0_mp_rank_00", "0_mp_rank_01"]), (1 << 31, ["0_mp_rank_00"])])
def test_deepspeeds_model_parallel_ranks_count(parts, names):
    state = {"module": {}, "ds_version": "0.19", "mp_world_size": parts, "dp_world_size": 1, "param_shapes": []}
    runs = Runs({f"m/global_step1/zero_pp_rank_{name}_optim_states.pt": PT for name in names})
    runs.put("m/global_step1/mp_rank_00_model_states.pt", torch_saved(state))
    assert only_step(runs).incomplete[0] == "mp_rank_01_model_states.pt is missing"
    runs.put("m/global_step1/mp_rank_01_model_states.pt", torch_saved(state))
    assert only_step(runs).complete == (parts == 2)


@pytest.mark.parametrize("pointer", [None, b"5"])
def test_verl_needs_every_rank_of_each_role(pointer):
    runs = Runs({TRACKER: pointer})
    for role in "actor", "critic":
        for kind in "model", "optim":
            for rank in 0, 1:
                runs.put(f"m/global_step_10/{role}/{kind}_world_size_2_rank_{rank}.pt", PT)
                assert only_step(runs).complete == (pointer is None and (kind, rank) == ("optim", 1))
        runs.put(f"m/global_step_10/{role}/fsdp_config.json", b'{"FSDP_version": 1, "world_size": 2}')
        assert (only_step(runs).complete, only_step(runs).is_marked) == (True, False)
    runs.put("m/global_step_10/data.pt", PT)
    assert (only_step(runs).is_marked, runs.latest("m")) == (True, "m/global_step_10")
    runs.put(TRACKER, b"10")
    runs.put("m/global_step_10/actor/optim_world_size_2_rank_1.pt", None)
    assert only_step(runs).incomplete == ["actor/optim_world_size_2_rank_1.pt is missing"]


@pytest.mark.parametrize(
    ("saved_as", "marker"),
    [
        ("gpt-step={}/model.pt", "gpt-step={}"),
        ("gpt-step={}.ckpt", "gpt-step={}"),
        ("gpt-step={}-EMA.ckpt", "gpt-step={}"),
        ("gpt--val_loss=0.25-step={}-last.ckpt", "gpt--val_loss=0.25-step={}-last"),
        ("gpt-step={}-last-EMA/model.pt", "gpt-step={}-last"),
    ],
)
def test_nemos_marker_keeps_a_step_incomplete(saved_as, marker):
    runs = Runs({f"m/{saved_as.format(step)}": PT for step in (99, 199)})
    runs.put(f"m/{marker.format(199)}-unfinished", b"")
    assert runs.node("m/latest").target == "99"
    assert runs.index("m/199")["incomplete"] == [f"the file {marker.format(199)}-unfinished marks it as unfinished"]
    runs.put(f"m/{marker.format(199)}-unfinished", None)
    assert runs.node("m/latest").target == "199"


def test_only_a_marker_at_the_top_vouches_for_a_step(shards):
    runs = Runs({f"m/{place}/{name}": data for place in ("step-1", "step-2/model") for name, data in shards.items()})
    assert [step.is_marked for step in runs.models.steps(runs.tree, "m")] == [True, False]
    lone = Runs({"m/step-1.pt": PT})
    assert (only_step(lone).is_marked, only_step(lone).mixed, lone.layouts_read) == (False, "", 0)
