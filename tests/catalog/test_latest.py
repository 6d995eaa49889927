import pytest

from ckptfs.errors import CannotResume, Damaged, NotFound, Unavailable
from tests.catalog.memory_runs import Runs, saved, torch_saved

PT = saved()


def recording(**values):
    import torch

    return torch_saved({"state_dict": {"w": torch.ones(1)}, **values})


@pytest.mark.parametrize("broken", [PT[:-30], PT[:2], b"", bytes(500)])
def test_latest_is_the_highest_whole_step(broken):
    runs = Runs({"m/step-9.pt": PT, "m/step-10.pt": PT, "m/step-11.pt": broken})
    assert runs.node("m/latest").target == "10"
    assert runs.layouts_read == 0
    assert runs.latest("m") == "m/step-10.pt"
    index = runs.index("m/11")
    assert not index["complete"] and index["incomplete"] and index["problems"]["step-11.pt"]


def test_only_the_top_steps_are_read():
    runs = Runs({f"m/{step}/{name}.pt": saved(a=step, b=0) for step in range(50) for name in ("model", "optimizer")})
    assert len(runs.ls("m")) == 51
    assert runs.latest("m") == "m/49"
    assert runs.layouts_read == 2


def test_the_step_recorded_in_a_file_counts():
    runs = Runs({"m/step-100.pt": PT, "m/best.pt": PT, "m/last.ckpt": recording(global_step=100)})
    assert runs.latest("m") == "m/step-100.pt"
    runs.put("m/last.ckpt", recording(global_step=150))
    assert (runs.node("m/latest").target, runs.latest("m")) == ("last", "m/last.ckpt")


def test_a_recorded_step_is_not_compared_with_an_epoch():
    runs = Runs({"m/epoch=5.ckpt": PT, "m/best.ckpt": recording(global_step=800, epoch=2)})
    assert runs.latest("m") == "m/epoch=5.ckpt"
    runs.put("m/last.ckpt", recording(global_step=2400, epoch=6))
    assert runs.latest("m") == "m/last.ckpt"


def test_without_numbers_the_newest_weights_are_latest():
    runs = Runs({"m/b.pt": PT, "m/a.pt": PT, "m/optimizer.pt": PT})
    assert runs.latest("m") == "m/a.pt"
    runs.put("m/b.pt", PT)
    assert runs.latest("m") == "m/b.pt"


def test_the_loader_takes_a_lone_file_but_the_directory_of_a_pretrained_model():
    runs = Runs({"m/1/model.pt": PT, "m/1/notes.txt": b"", "h/1/pytorch_model.bin": PT, "h/1/config.json": b"{}"})
    assert (runs.latest("m"), runs.latest("h/")) == ("m/1/model.pt", "h/1")


def test_errors_name_the_nearest_model_or_what_is_missing():
    runs = Runs({"gpt2/step-1.pt": PT[:-30], "team/bert/1.pt": PT})
    with pytest.raises(NotFound, match="the nearest is 'gpt2'"):
        runs.latest("gtp2")
    with pytest.raises(CannotResume, match="such as 'team/bert'"):
        runs.latest("team")
    with pytest.raises(NotFound, match=r"no complete step.*step-1\.pt is cut short"):
        runs.latest("gpt2")
    with pytest.raises(NotFound, match="no step '11'; the nearest is '1'"):
        runs.models.step(runs.tree, "gpt2", 11)
    with pytest.raises(NotFound, match="no group 'ema': its groups are 'model'"):
        runs.models.step(runs.tree, "team/bert").arrays("ema")
    with pytest.raises(NotFound, match="no checkpoints"):
        Runs().latest("gpt2")
    assert runs.ls("gpt2") == ["1"]


def test_a_deepspeed_step_that_records_no_world_size_is_complete_once_its_pointer_names_it():
    runs = Runs({f"m/global_step{step}/mp_rank_00_model_states.pt": PT for step in (5, 10)})
    assert runs.node("m/latest") is None
    runs.put("m/latest", b"global_step5")
    assert (runs.node("m/latest").target, runs.latest("m")) == ("5", "m")
    runs.put("m/latest", b"global_step10\n")
    assert (runs.node("m/latest").target, runs.latest("m")) == ("10", "m")
    assert runs.index("m/5")["complete"]


def test_a_trainers_state_may_have_a_bom_and_nan():
    state = b'\xef\xbb\xbf{"global_step": 5, "log_history": [{"step": 4, "acc": 1}, {"step": 5, "loss": NaN}]}'
    runs = Runs({"m/checkpoint-5/pytorch_model.bin": PT, "m/checkpoint-5/trainer_state.json": state})
    assert runs.index("m/5")["metadata"] == {"step": 5, "metrics": {"loss": None}}
    assert runs.latest("m") == "m/checkpoint-5"


def test_a_trainers_numbers_that_are_text_are_said_to_be_left_out():
    state = b'{"global_step": "5", "log_history": [{"step": 5, "loss": "1e-3", "acc": 1, "note": "fine"}]}'
    index = Runs({"m/checkpoint-5/pytorch_model.bin": PT, "m/checkpoint-5/trainer_state.json": state}).index("m/5")
    assert (index["complete"], index["metadata"]) == (True, {"step": 5, "metrics": {"acc": 1}})
    assert index["problems"] == {"trainer_state.json": "'loss' is left out: it is a number written as text"}


def test_a_step_tells_which_files_of_an_earlier_one_it_lacks():
    runs = Runs({"m/model-step-9.pt": PT, "m/optimizer-step-9.pt": PT, "m/model-step-10.pt": PT})
    before, after = runs.models.steps(runs.tree, "m")
    assert after.complete
    missing_files = runs.models.timeline(runs.tree, "m").missing_files
    assert (missing_files(after), missing_files(before)) == (["optimizer-step-9.pt"], [])


def test_an_outage_fails_latest_and_is_not_remembered():
    runs = Runs({"m/1.pt": PT, "m/2/optimizer.pt": PT})
    file = runs.put("m/2/model.pt", saved(x=1, y=2))
    runs.failures[file.content.id] = Unavailable("no answer")
    with pytest.raises(Unavailable):
        runs.latest("m")
    runs.failures.clear()
    assert runs.latest("m") == "m/2"


def test_a_damaged_file_hides_no_other_and_is_not_remembered():
    runs = Runs({"m/1.pt": PT, "m/2/optimizer.pt": PT})
    file = runs.put("m/2/model.pt", saved(x=1, y=2))
    runs.failures[file.content.id] = Damaged("a chunk does not match its hash")
    assert runs.ls("m") == ["1", "2", "latest"]
    assert runs.ls("m/2") == ["index.json", "optimizer", "source"]
    assert runs.index("m/2")["problems"] == {"model.pt": "a chunk does not match its hash"}
    assert runs.latest("m") == "m/1.pt"
    runs.failures.clear()
    assert runs.latest("m") == "m/2"
    assert runs.index("m/2")["complete"] and "model.pt" in runs.ls("m/2")
