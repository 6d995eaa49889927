"""Going back to an earlier step from Python."""

import shlex

import numpy as np
import pytest

import ckptfs
from ckptfs.errors import CannotResume, NotFound, UsageError
from tests.api.inspecting import head
from tests.cli import commands


def job(run, last, gain=1.0, nan_from=None, load=None, **options):
    """Trains up to a step. Gives the step that it began with, and the weight that it had then."""
    import torch

    model = torch.nn.Linear(1, 1, bias=False)
    model.weight.data[:] = 0
    with ckptfs.Checkpointer(run, model=model, every_steps=5, **options) as checkpoints:
        first = max(checkpoints.next_step, 1) if load is None else run.load(load, model=model) + 1
        began = first, model.weight.item()
        for step in range(first, last + 1):
            model.weight.data += np.nan if step == nan_from else gain
            checkpoints.save(step, metadata={"loss": model.weight.item()})
    return began


def test_a_run_is_rewound_forked_and_has_steps_removed(run, machine):
    for step in (1, 2, 3, 4):
        run.save(step, state={"w": np.full(2, step)})
    run.remove(4)
    forked = run.fork(1, "exp/two")
    assert (run.rewind(2), run.rewind(2)) == ("m.rewound-1", None)
    run.remove(1)
    for each, step in ((run, 2), (forked, 1), (machine("m.rewound-1"), 3)):
        assert (each.steps(), each.read("state")["w"][0]) == ([step], step)
    for call, error in ((run.rewind, NotFound), (run.remove, NotFound), (lambda _: run.fork(2, "exp/two"), UsageError)):
        with pytest.raises(error):
            call(9)
    with pytest.raises(UsageError):
        run.remove(None)


def test_a_diverged_run_keeps_its_last_sound_step_and_the_restart_names_the_way_back(run, machine, caplog, capsys):
    job(run, 60, nan_from=37, keep_last=3)
    assert 35 in run.steps() and 60 in run.steps()
    assert caplog.messages == ["m/40 has diverged: model/weight went NaN or infinite"]
    assert "nan" in commands.run(capsys, "ls", run.connection.saver.store.backend.url, "m").lower()
    with pytest.raises(CannotResume, match="m/60 has diverged") as raised:
        job(machine(), 60, keep_last=3)
    with pytest.raises(UsageError, match="has diverged"):
        run.fork(60, "copy")
    commands.run(capsys, *shlex.split(str(raised.value).partition("step 35: ")[2])[1:])
    assert job(machine(), 60, keep_last=3) == (36, 35)
    assert (run.steps(), run.tensor("weight").item()) == ([50, 55, 60], 60)


def test_resume_from_rewinds_once(run, machine):
    job(run, 60, nan_from=50)
    number = head(run).number
    assert job(machine(), 31, resume_from=30) == (31, 30)  # it ends before its first save
    assert head(run).number == number + 1
    assert job(machine(), 45, gain=2, resume_from=30, keep_last=2) == (31, 30)
    assert run.steps() == [40, 45]
    assert job(machine(), 50, resume_from=30) == (46, 60)
    run.rewind(40)
    assert job(machine(), 45, resume_from=30) == (41, 50)
    assert machine("m.rewound-1").steps() == [35, 40, 45, 50, 55, 60]


def test_resume_from_the_highest_step_counts_too_and_rewind_goes_back_again(run):
    job(run, 10)
    assert [job(run, 20, resume_from=10)[0] for _ in range(2)] == [11, 21]
    run.rewind(10)
    assert job(run, 20, resume_from=10)[0] == 11
    assert job(run, 5, resume_from=5)[0] == 6


def test_resume_from_never_starts_from_nothing_and_a_new_run_forgets_the_old_rewind(run):
    with pytest.raises(NotFound):
        job(run, 5, resume_from=5)
    job(run, 5)
    job(run, 5, resume_from=5)
    run.remove(5)
    with pytest.raises(CannotResume, match="leave out resume_from"):
        job(run, 5, resume_from=5)
    job(run, 10)
    assert job(run, 5, resume_from=5, enabled=False)[0] == 1 and run.steps() == [5, 10]
    assert job(run, 5, resume_from=5)[0] == 6


@pytest.mark.parametrize("last", [35, 45])
def test_a_job_that_loads_an_earlier_step_and_trains_on_sets_the_old_line_aside(run, machine, caplog, last):
    job(run, 60)
    job(run, last, gain=2, load=30, keep_last=2)
    assert (run.steps(), machine("m.rewound-1").steps()) == ([last - 5, last], [35, 40, 45, 50, 55, 60])
    assert job(machine(), last) == (last + 1, 30 + 2 * (last - 30))
    assert caplog.messages == ["went back to m/30: the later steps are now in m.rewound-1"]


def test_the_loaded_step_may_be_gone_by_the_next_save_and_any_run_may_load_it(run, machine):
    for step in (1, 2, 3):
        run.save(step, state=[step])
    with ckptfs.Checkpointer(run, state=(state := [0])) as checkpoints:
        machine().load(1, state=state)
        run.remove(1)
        checkpoints.save(2, force=True)
    assert (run.steps(), run.read("state"), machine("m.rewound-1").steps()) == ([2], [1], [2, 3])


def test_other_loads_rewind_nothing_and_below_the_highest_step_nothing_is_pruned(run, machine, caplog):
    other = machine("other")
    other.save(1, state=[1])
    for step in (1, 100):
        run.save(step, state=[step])
    with ckptfs.Checkpointer(run, state=(state := [0]), keep_last=1) as checkpoints:
        run.load(1, state=state)  # to evaluate it
        run.load(state=state)
        run.load(1, state=[0])
        other.load(1, state=state)
        for step in (20, 30, 40):
            checkpoints.save(step, force=True)
    assert (run.steps(), run.latest()) == ([1, 20, 30, 40, 100], 100)
    assert [message.partition(":")[0] for message in caplog.messages] == ["a restart would resume from step 100"]


def test_earlier_weights_under_a_higher_number_rewind_nothing(run):
    for step in (1, 2):
        run.save(step, state=[step])
    with ckptfs.Checkpointer(run, state=(state := [0])) as checkpoints:
        run.load(1, state=state)
        checkpoints.save(3, force=True)
        checkpoints.save(3, force=True)
    assert run.steps() == [1, 2, 3]


def test_a_step_that_is_passed_over_is_told_of_once_and_does_not_stop_pruning(run, natively, caplog):
    job(run, 5)
    natively(lambda directory: (directory / "step-100.pt").write_bytes(b"PK\3\4"))
    job(run, 25, keep_last=1)
    assert (run.steps(), [message.split(",")[0] for message in caplog.messages]) == ([25], ["passed over m/100"])


def test_the_keras_callback_resumes_from_an_earlier_step_once(run, machine, keras):
    def fit(epochs, spoiled=False, **options):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, name="dense")])
        model.compile("sgd", "mse", run_eagerly=True)
        x = np.full((2, 1), np.nan if spoiled else 1.0)
        callback = ckptfs.KerasCallback(run, every_steps=2, **options)
        return model.fit(x, x, batch_size=1, epochs=epochs, callbacks=[callback], verbose=0).epoch

    fit(1)
    fit(3, spoiled=True)
    with pytest.raises(CannotResume):
        fit(3)
    assert (fit(2, resume_from=2), fit(3, resume_from=2)) == ([1], [2])
    assert (run.steps(), machine("m.rewound-1").steps()) == ([2, 4, 6], [4, 6])
