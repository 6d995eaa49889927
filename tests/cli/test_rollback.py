"""`rewind`, `fork` and `rm`."""

import os
import random
import shlex

import pytest

from ckptfs.adapters.sources import BytesSource
from ckptfs.catalog.members import follow
from ckptfs.operations.rollback import rewinding
from ckptfs.operations.view import view_of
from ckptfs.store.log.entries import find
from ckptfs.writing.saver import NewFile
from tests.catalog.memory_runs import saved
from tests.catalog.test_layouts import LAYOUTS, MARKED_NAME, TEMPLATES, TEXT, contents
from tests.cli.commands import User, run
from tests.external_buckets import ExternalBucket
from tests.storing import checkpoint, floats

PT = saved()


def fill(user, files, model="m"):
    """Saves one file after the other, written as in the table of layouts."""
    for file in files.split():
        name, marks, target = MARKED_NAME.fullmatch(file).groups()
        if target:
            user.link(f"{model}/{name}", target)
        else:
            user.save({f"{model}/{name}": b"{}" if name.endswith(TEXT) else contents(marks)})


def names(user, model="m"):
    directory = find(user.store.log.refresh().root, tuple(model.split("/")))
    return set(directory.children) if directory else set()


def latest(user, model="m"):
    return user.run("latest", model).strip().removeprefix("runs/")


def commits(user):
    return user.store.log.refresh().number


def type_line(user, line):
    return run(user.capsys, *shlex.split(line)[1:])


def test_rewind_sets_later_steps_aside_in_one_commit_that_moves_no_data(user):
    for step in (10, 20, 30, 40):
        user.save({f"m/step-{step}.safetensors": checkpoint(w=floats(step))})
    user.run("pin", "m/40")
    before, number, stored = user.files(), commits(user), set(user.store.backend.list("packs/"))
    assert user.run("rewind", "m/20") == "Moved 2 steps to m.rewound-1: 30, 40.\nm/20 is the latest.\n"
    assert (commits(user), set(user.store.backend.list("packs/"))) == (number + 1, stored)
    assert (latest(user), latest(user, "m.rewound-1")) == ("m/step-20.safetensors", "m.rewound-1/step-40.safetensors")
    assert {path.replace(".rewound-1", ""): data for path, data in user.files().items()} == before
    assert "is pinned" in user.run("rm", "m.rewound-1", code=2)
    assert user.run("rewind", "m/20") == "No step is later.\nm/20 is the latest.\n"
    assert commits(user) == number + 1
    assert user.json("rewind", "runs/m/step-10.safetensors") == {
        "latest": "m/10",
        "set_aside": "m.rewound-2",
        "steps": ["20"],
        "moved": ["runs/m/step-20.safetensors"],
        "pointers": [],
    }


@pytest.mark.parametrize(
    ("files", "step", "moved"),
    [
        ("step-1.pt step-2.pt step-3.pt! last.ckpt", "1", "step-2.pt step-3.pt last.ckpt"),
        ("step-1.pt+ step-2.pt+ last.pt!", "1", "step-2.pt last.pt"),
        ("step-1.pt last.pt#1 step-2.pt", "1", "step-2.pt"),
        ("step-1.pt step-2.pt best.pt vae.pt train.log", "1", "step-2.pt"),
        ("step-1.pt step-2.pt best.pt#2", "1", "step-2.pt best.pt"),
        ("step-10.pt step-20.pt step-30.pt best-step5.pt best-step25.pt", "20", "step-30.pt best-step25.pt"),
        ("epoch-1.pt step-100.pt epoch-2.pt step-200.pt", "100", "epoch-2.pt step-200.pt"),
        ("epoch_0_step_900.pt epoch_1_step_100.pt epoch_1_step_400.pt", "100", "epoch_1_step_400.pt"),
        ("G_100.pth D_100.pth G_200.pth D_200.pth D_300.pth", "100", "G_200.pth D_200.pth D_300.pth"),
        ("step-1.pt step-2.pt last.pt>step-2.pt end>last.pt first>step-1.pt", "1", "step-2.pt last.pt end"),
        ("step-1.pt step-2.pt last.pt>/mnt/runs/m/step-2.pt", "1", "step-2.pt last.pt"),
        ("step-1/model.pt step-2/args.json", "1", "step-2"),
        ("1/model.pt 1/ema.pt 2/model.pt 3/model.pt", "2", "1 3"),
        ("step-30.pt step-60.pt step-35.pt", "35", "step-60.pt"),
    ],
)
def test_what_rewind_moves(user, files, step, moved):
    fill(user, files)
    before = names(user)
    user.run("rewind", f"m/{step}")
    assert (names(user), names(user, "m.rewound-1")) == (before - set(moved.split()), set(moved.split()))
    root = user.store.log.refresh().root
    assert all(follow(root, ("m.rewound-1", name)) for name in moved.split())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_in_any_layout_a_step_becomes_the_latest_and_no_file_is_lost(user, layout):
    files, steps, *_ = LAYOUTS[layout]
    fill(user, files)
    step, before = steps.split()[0], user.files()
    user.run("fork", f"m/{step}", "new")
    expected = latest(user, "new").replace("new", "m", 1)
    user.run("rewind", f"m/{step}")
    assert latest(user) == expected
    after = user.files()
    for path, data in before.items():
        assert data in (after.get(path), after.get("m.rewound-1" + path[1:])) or data == b"{}"


@pytest.mark.parametrize("seed", range(20))
def test_whatever_the_names_and_their_order_a_usable_step_becomes_the_latest(user, seed):
    rng = random.Random(seed)
    templates = rng.sample(TEMPLATES, rng.randint(1, 4))
    for _ in range(10):
        name = rng.choice(templates).format(number := rng.randint(1, 9), other := rng.randint(0, 2))
        fill(user, name + rng.choice(["", "", "+", "!", f"#{number}", f"#{other}"]))
    view, before = view_of(user.store), user.files()
    timeline = view.models.timeline(view.runs, "m")
    step = rng.choice([timeline.step(each) for each in timeline.scan.steps.values() if not timeline.obstacle(each)])
    done = rewinding.rewind(user.store, view.models, "m", step.name)
    view = view_of(user.store)
    assert view.models.resume(view.runs, "m", tell=pytest.fail).paths == view.step(done.latest).paths == step.paths
    assert {path.replace(".rewound-1", ""): data for path, data in user.files().items()} == before


POINTERS = {
    "latest": ("global_step{0}/mp_rank_00_model_states.pt", "global_step{0}"),
    "latest_checkpointed_iteration.txt": ("iter_{0:07}/mp_rank_00/model_optim_rng.pt", "{0}"),
    "last_checkpoint": ("epoch_{0}.pth", "/mnt/runs/{1}/epoch_{0}.pth"),
}


@pytest.mark.parametrize("pointer", POINTERS)
def test_pointer_files_stay_true(user, pointer):
    file, text = POINTERS[pointer]
    for step in (1, 2, 3, 4):
        user.save({f"m/{file.format(step)}": PT, f"m/{pointer}": text.format(step, "m").encode()})

    def check(model, step):
        assert user.files()[f"{model}/{pointer}"].decode() == text.format(step, model)
        user.store.log.refresh()
        assert view_of(user.store).step(model).number == step

    user.run("fork", "m/1", "sweep/new")
    check("sweep/new", 1)
    assert user.json("rm", "m/4")["pointers"] == [f"runs/m/{pointer}"]
    check("m", 3)
    user.run("restore", "m/4")
    check("m", 4)
    assert user.json("rewind", "m/2")["pointers"] == [f"runs/m/{pointer}"]
    check("m", 2)
    check("m.rewound-1", 4)
    user.run("rm", "m/1")
    check("m", 2)
    undo = user.json("rm", "m/2")["undo"]
    assert not names(user)
    type_line(user, undo)
    check("m", 2)


def test_restoring_a_step_that_its_trainer_deleted_leaves_the_pointer(user):
    file, text = POINTERS["latest"]
    user.save({f"m/{file.format(1)}": PT, "m/latest": text.format(1).encode()})
    newer = {f"m/{file.format(2)}": PT, "m/latest": text.format(2).encode()}
    files = {tuple(path.split("/")): NewFile(BytesSource(data)) for path, data in newer.items()}
    user.saver.save(files, lambda transaction: transaction.remove(("m", "global_step1")))
    user.run("restore", "m/1")
    assert user.files()["m/latest"] == b"global_step2"


def test_a_latest_that_is_a_link_or_a_number_keeps_its_form(user):
    fill(user, "step-1/model.pt step-2/model.pt step-3/model.pt latest>step-3")
    fill(user, "step-1/model.pt step-2/model.pt", "n")
    user.save({"n/latest": b"2\n"})
    user.run("rm", "m/3")
    for model in "mn":
        user.run("rewind", f"{model}/1")
    root = user.store.log.refresh().root
    assert [find(root, (model, "latest")).target for model in ("m", "m.rewound-1")] == [b"step-1", b"step-2"]
    assert [user.files()[f"{model}/latest"] for model in ("n", "n.rewound-1")] == [b"1", b"2"]


def test_steps_take_along_what_they_share_and_link_to(user):
    fill(user, "config.json tokenizer.json train.log base.pt step-1/a.pt step-2/a.pt step-2/frozen.pt>../base.pt")
    fill(user, "step-1/frozen.pt>../step-2/frozen.pt serving/1/model.pt serving/2/model.pt")
    user.link("chosen", "m/step-2")
    user.run("pin", "m/2")
    user.run("fork", "m/2", "new")
    user.run("rewind", "m/1")
    assert names(user, "new") == {"config.json", "tokenizer.json", "step-2"}
    assert names(user, "m.rewound-1") == {"config.json", "tokenizer.json", "step-2", "serving"}
    assert (names(user, "m/serving"), names(user, "m.rewound-1/serving")) == ({"1"}, {"2"})
    root = user.store.log.refresh().root
    assert follow(root, ("chosen",)) is find(root, ("m.rewound-1", "step-2"))
    base = find(root, ("m", "base.pt")).content
    for path in ("m/step-1", "m.rewound-1/step-2", "new/step-2"):
        assert follow(root, (*path.split("/"), "frozen.pt")).content == base
    user.run("rm", "new")  # it has no pins


def test_the_pin_of_a_shared_file_goes_with_its_step(user):
    user.save(
        {"m/net-symbol.json": b"{}", "m/net-0001.params": saved(".params"), "m/net-0002.params": saved(".params")}
    )
    user.run("pin", "m/2")
    user.run("rewind", "m/1")
    assert find(user.store.log.refresh().root, ("m.rewound-1", "net-symbol.json")).pinned
    user.run("rm", "m")


def test_only_a_rule_that_names_it_prunes_what_was_set_aside(user):
    fill(user, "step-1.pt step-2.pt step-3.pt step-4.pt", "all/m")
    user.run("rewind", "all/m/2")
    reasons = {each["step"]: each["reason"] for each in user.json("prune", "all", "--keep-last", 1)}
    assert (reasons["all/m/1"], reasons["all/m.rewound-1/3"]) == ("", "set aside by a rewind")
    user.run("prune", "all/m.rewound-1", "--keep-last", 1)
    assert names(user, "all/m.rewound-1") == {"step-4.pt"}


def test_a_step_pattern_holds_for_the_new_model_from_the_same_commit(user):
    user.run("config", "steps.m", "w{step}.dat")
    for step in (1, 2, 3):
        user.save({f"m/w{step}.dat": b"weights"})
    number = commits(user)
    assert user.json("fork", "m/2", "new") == {"source": "m/2", "model": "new", "latest": "new/2"}
    user.run("rewind", "m/1")
    assert (latest(user, "new"), latest(user, "m.rewound-1")) == ("new/w2.dat", "m.rewound-1/w3.dat")
    assert commits(user) == number + 2


def test_checkpoints_directly_in_runs(user):
    for name in ("other/step-1.pt", "step-1.pt", "step-2.pt"):
        user.save({name: PT})
    user.run("rewind", "_/1")
    undo = user.json("rm", "_")["undo"]
    assert set(user.files()) == {"other/step-1.pt", "_.rewound-1/step-2.pt"}
    type_line(user, undo)
    assert "step-1.pt" in user.files()


def test_rm_takes_links_to_a_step_with_it_and_its_last_line_undoes_no_more_than_it_did(user):
    fill(user, "step-1.pt step-2.pt step-3.pt step-4.pt last.pt>step-4.pt notes.txt")
    user.run("rm", "m/1")
    assert user.json("rm", "m/latest")["removed"] == ["runs/m/last.pt", "runs/m/step-4.pt"]
    before = user.files()
    said, undo = user.run("rm", "m").splitlines()
    assert said == "Removed 2 steps: runs/m."
    user.run("latest", "m", code=3)
    type_line(user, undo.removeprefix("To undo: "))
    assert user.files() == before


def test_the_line_for_a_model_with_no_usable_step_starts_it_from_nothing(user):
    fill(user, "step-1.pt! step-2.pt!")
    type_line(user, user.run("latest", "m", code=8).partition("from nothing: ")[2])
    user.run("latest", "m", code=3)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("rewind m", 2, "name one of its steps"),
        ("rewind m/7", 3, "has no step '7'"),
        ("rewind m/4", 2, "cannot rewind to m/4: it is incomplete"),
        (f"rewind {'x' * 250}/1", 2, "cannot be the name"),
        ("fork m/4 new", 2, "cannot fork m/4: it is incomplete"),
        ("fork m/1 m", 2, "exists"),
        ("fork m/1 m/step-1/new", 2, "reads as a step"),
        ("fork m/1 m/notes.txt/new", 2, "cannot hold a model"),
        ("fork m/1 new.tmp", 2, "temporary"),
        ("fork m/1 ../new", 2, "'..'"),
        ("fork m/1 /", 2, "needs a name"),
        ("rm m/1", 2, "'m/1' is pinned"),
        ("rm m", 2, "'m/1' is pinned"),
        ("rm m/2", 2, "'runs/other/w.pt' links to it"),
        ("rm runs/m/step-3/a.pt", 2, "only a part of a step"),
        ("rm runs", 2, "name a model"),
        ("rm nothing", 3, "no model"),
    ],
)
def test_a_refusal_changes_nothing(user, arguments, code, message):
    fill(user, " ".join(f"step-{step}/{name}.pt" for step in (1, 2, 3) for name in "ab") + " step-4/a.pt! notes.txt")
    fill(user, "w.pt>../m/step-2/a.pt", "other")
    fill(user, "step-1.pt step-2.pt", "x" * 250)
    user.run("pin", "m/1")
    number = commits(user)
    assert message in user.run(*arguments.split(), code=code)
    assert commits(user) == number


def test_external_objects_are_hidden_by_rm_and_must_be_imported_to_move(connect, server, bucket, capsys):
    external, user = ExternalBucket(server, bucket), User(connect(), capsys)
    external.put({f"m/step-{step}.pt": PT for step in (1, 2, 3)})
    objects = external.objects()
    undo = user.json("rm", "m/3")["undo"]
    assert (latest(user), external.objects()) == ("m/step-2.pt", objects)
    type_line(user, undo)
    assert latest(user) == "m/step-3.pt"
    assert "ckptfs import" in user.run("fork", "m/1", "new", code=2)
    type_line(user, user.run("rewind", "m/1", code=2).partition("First: ")[2])
    user.run("rewind", "m/1")
    assert (latest(user), latest(user, "m.rewound-1")) == ("m/step-1.pt", "m.rewound-1/step-3.pt")


def test_a_mount_follows_and_tensorflow_resumes_by_its_own_pointer(mount, connect, capsys):
    import tensorflow as tf

    mounted, user, value = mount(), User(connect(), capsys), tf.Variable(0)
    state = tf.train.Checkpoint(value=value)
    manager = tf.train.CheckpointManager(state, str(mounted.runs / "m"), max_to_keep=None)
    for step in (1, 2, 3, 4):
        value.assign(step)
        manager.save(step)

    def resumed(model):
        state.restore(tf.train.latest_checkpoint(str(mounted.runs / model)))
        return int(value), os.readlink(mounted.models / model / "latest")

    user.run("fork", "m/1", "new")
    user.run("rm", "m/4")
    user.run("rewind", "m/2")
    assert [resumed(model) for model in ("m", "m.rewound-1", "new")] == [(2, "2"), (3, "3"), (1, "1")]
    assert "mountpoint" in run(capsys, "rewind", mounted.path, "m/1", code=2)
