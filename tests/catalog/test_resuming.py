"""When a job may start from nothing, when it must stop, and what it is told."""

import pytest
from msgspec.structs import replace

from ckptfs.errors import CannotResume, NotFound
from ckptfs.operations import pruning
from ckptfs.operations.retention import Policy
from tests.catalog.memory_runs import Runs, saved

PT, CUT = saved(), saved()[:-30]


def kept(runs, **rules):
    return [each.name for each in pruning.plan(runs.tree, runs.models, "m", Policy(**rules)) if each.reason]


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"m/train.log": b"text", "m/config.yaml": b"a: 1", "m/tokenizer.model": b"\0", "m/wandb/x.bin": b"\0"},
        {"m/runs/events.out.tfevents.1": b"\0", "m/training_args.bin": PT, "m/.tmpAb3xYz": CUT},
        {"m/step-1.pt": CUT},
        {"m/step-1.pt": b""},
        {"m/serving/1/model.pt": PT},
    ],
)
def test_a_job_may_start_from_nothing(files):
    with pytest.raises(NotFound):
        Runs(files).latest("m")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"m/model_5.joblib": b"\0"}, "'model_5.joblib' may be a checkpoint.*ckptfs config STORE steps.m"),
        ({"m/save/state.dat": b"\0"}, "'save/state.dat' may be a checkpoint"),
        ({"m/step-1.pt": CUT, "m/state.dat": b"\0"}, "'state.dat' may be"),
        ({"m/step-1.pt": bytes(range(256)) * 9}, "not a whole checkpoint"),
        ({"m/step-1.pt": CUT, "m/step-2.pt": CUT}, "step-2.pt is cut short.*ckptfs rm STORE m"),
        ({"m/version_0/checkpoints/step=5.ckpt": PT}, "such as 'm/version_0/checkpoints'"),
        ({"m/2025-03-04/model.pt": PT}, "such as 'm/2025-03-04'"),
    ],
)
def test_a_job_does_not_start_from_nothing_beside_what_may_be_its_checkpoints(files, message):
    with pytest.raises(CannotResume, match=message):
        Runs(files).latest("m")


def test_a_lone_checkpoint_that_was_being_overwritten_is_no_unfinished_first_one():
    runs = Runs()
    runs.put("m/last.pt", replace(runs.file(CUT), last_whole=runs.file(PT).content))
    with pytest.raises(CannotResume, match=r"ckptfs restore STORE runs/m/last\.pt"):
        runs.latest("m")


def test_a_damaged_step_is_passed_over_until_it_is_healed():
    runs, told = Runs({"m/step-1.pt": PT}), []
    file = runs.put("m/step-2.pt", saved(x=1))
    assert runs.node("m/latest").target == "2"
    runs.damaged.add(file.content.id)
    assert runs.node("m/latest").target == runs.models.latest_step(runs.tree, "m", told.append).name == "1"
    assert told == ["passed over m/2, which has data that is damaged in the store"]
    runs.put("m/step-1.pt", None)
    with pytest.raises(CannotResume, match="damaged"):
        runs.latest("m")
    runs.damaged.clear()
    assert runs.node("m/latest").target == "2"


def test_only_newer_steps_are_said_to_be_passed_over():
    runs, told = Runs({"m/old-step-9.pt": CUT, "m/1/model.pt": PT, "m/1/optimizer.pt": PT}), []
    runs.put("m/2/model.pt", PT)
    runs.put("m/3/model.pt", CUT)
    assert runs.models.latest_step(runs.tree, "m", told.append).name == "1"
    assert [line.split()[2] for line in told] == ["m/3,", "m/2,"]
    assert "nothing like optimizer.pt" in told[1]


def test_a_diverged_run_stops_and_keeps_its_last_sound_step():
    runs = Runs({f"m/step-{step}.pt": PT for step in range(25, 65, 5)})
    for step in range(40, 65, 5):
        runs.spoil(f"m/step-{step}.pt")
    with pytest.raises(CannotResume, match=r"m/60 has diverged: model/b and 1 more.*ckptfs rewind STORE m/35$"):
        runs.latest("m")
    assert runs.node("m/latest").target == "35"
    assert kept(runs, keep_last=3) == ["35", "50", "55", "60"]
    runs.put("m/step-65.pt", PT)
    assert runs.latest("m") == "m/step-65.pt"


def test_what_was_never_finite_is_no_divergence():
    runs = Runs({f"m/step-{step}.pt": PT for step in (1, 2, 3)})
    for step in (1, 2):
        runs.spoil(f"m/step-{step}.pt", "inf")
    runs.put("m/step-3.pt", None)
    assert runs.latest("m") == "m/step-2.pt"
    runs.put("m/step-3.pt", PT)
    runs.spoil("m/step-3.pt")
    with pytest.raises(CannotResume, match=r"m/2$"):
        runs.latest("m")


def test_a_model_whose_layers_have_new_names_can_diverge():
    runs = Runs({"m/step-1.pt": saved(dense=1.0), "m/step-2.pt": saved(dense_1=1.0)})
    runs.spoil("m/step-2.pt")
    with pytest.raises(CannotResume, match="rewind STORE m/1"):
        runs.latest("m")


def test_a_weight_that_the_last_sound_step_lacks_decides_nothing():
    runs = Runs({"m/step-1.pt": PT, "m/step-2.pt": saved(observer=1.0)})
    runs.spoil("m/step-2.pt", "inf")
    assert runs.latest("m") == "m/step-2.pt"


@pytest.mark.parametrize(("earlier", "message"), [({"m/best.pt": PT}, "rewind STORE m/best"), ({}, "No step is sound")])
def test_a_step_with_no_counter_can_diverge(earlier, message):
    runs = Runs({**earlier, "m/last.pt": PT})
    runs.spoil("m/last.pt")
    with pytest.raises(CannotResume, match=message):
        runs.latest("m")


@pytest.mark.parametrize("weights", ["model.safetensors", "adapter_model.safetensors"])
def test_a_pretrained_directory_is_one_step(weights):
    beside = ["README.md", "adapter_config.json" if "adapter" in weights else "config.json", "merges.txt"]
    runs = Runs({f"final/{name}": b"{}" for name in [*beside, "train.log", "eval_results.json"]})
    runs.put(f"final/{weights}", saved(".safetensors"))
    step = runs.node("final/latest").target
    assert runs.sources(f"final/{step}") == [f"runs/final/{name}" for name in sorted([*beside, weights])]
    assert runs.latest("final") == "final"


def test_files_with_one_bare_number_are_groups_under_lasting_names():
    runs = Runs({f"m/{name}_{step}.pt": PT for step in (5, 10) for name in ("model", "optimizer", "ema")})
    assert runs.groups("m/5") == runs.groups("m/10") == ["ema", "layers", "optimizer"]


def test_a_divergence_shows_where_each_name_is_a_series_of_its_own():
    runs = Runs({f"m/step{step}_lr0.{10 - step}.pt": saved(w=1.0) for step in (1, 2)})
    runs.spoil("m/step2_lr0.8.pt", "inf")
    with pytest.raises(CannotResume, match="rewind STORE m/1"):
        runs.latest("m")


def test_latest_follows_the_time_of_a_links_target():
    runs = Runs({"elsewhere/x.pt": PT, "m/a.pt": "../elsewhere/x.pt", "m/b.pt": saved(w=2.0)})
    assert runs.latest("m") == "m/b.pt"
    runs.put("elsewhere/x.pt", PT)  # the same bytes, later
    assert runs.latest("m") == "m/a.pt"
