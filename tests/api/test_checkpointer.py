import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import ckptfs
from ckptfs.errors import Refused, UsageError
from tests.api.inspecting import assert_same, download, head


@pytest.fixture
def gate(run, monkeypatch):
    """Holds uploads until it is set."""
    backend, gate = run.connection.saver.store.backend, threading.Event()
    put = backend.put
    monkeypatch.setattr(backend, "put", lambda *arguments: gate.wait(60) and put(*arguments))
    return gate


def test_it_saves_when_due_prunes_and_restores(run, machine):
    state = {"w": np.zeros(2)}
    with ckptfs.Checkpointer(run, state=state, every_steps=4, keep_last=1, keep_best=1, metric="loss") as checkpoints:
        saved = []
        for step in range(checkpoints.next_step, 15):
            state["w"] += 1
            if checkpoints.save(step, force=step == 5, metadata={"loss": abs(step - 8)}):
                saved.append(step)
    assert (saved, run.steps()) == ([4, 5, 8, 12], [8, 12])
    with ckptfs.Checkpointer(machine(), state=state, every_steps=4) as checkpoints:
        assert (checkpoints.next_step, checkpoints.metadata, state["w"][0]) == (13, {"loss": 4}, 13)
        assert not checkpoints.save(13)


def test_it_saves_by_the_clock(run, monkeypatch):
    real, offset = time.monotonic, 0
    monkeypatch.setattr(time, "monotonic", lambda: real() + offset)
    with ckptfs.Checkpointer(run, state=[1]) as checkpoints:
        for step in range(1, 6):
            offset += 301
            checkpoints.save(step)
            checkpoints.wait()
    assert run.steps() == [2, 4]


def test_switched_off_it_does_nothing(run):
    run.save(1, state=[1])
    with ckptfs.Checkpointer(run, state=(state := [0]), enabled=False) as checkpoints:
        assert not checkpoints.save(2, force=True)
    assert (checkpoints.next_step, state, head(run).number) == (0, [0], 1)


def test_save_returns_before_the_upload_and_later_changes_do_not_reach_it(run, gate):
    import torch

    model, keys = torch.nn.Linear(600, 600, bias=False), np.arange(3)
    state, table = {"array": np.zeros(3), "plain": [0]}, ckptfs.Table((keys, rows := np.zeros((3, 2))))

    def fill(value):
        model.weight.data[:] = state["array"][:] = state["plain"][0] = rows[:] = value

    with ckptfs.Checkpointer(run, model=model, state=state, table=table) as checkpoints:
        for step in (1, 2):
            gate.clear()
            fill(step)
            checkpoints.save(step, force=True)
            fill(-1)
            assert step not in run.steps()
            gate.set()
            checkpoints.wait()
    for step in (1, 2):
        found = run.tensor("weight", step), *run.read("state", step).values(), run.rows("table", keys, step)
        assert all((np.asarray(each) == step).all() for each in found)


def test_a_background_error_is_raised_by_the_next_save_or_on_exit(run, monkeypatch):
    def put(*arguments):
        raise Refused("access is denied")

    monkeypatch.setattr(run.connection.saver.store.backend, "put", put)
    with pytest.raises(Refused), ckptfs.Checkpointer(run, state=[1]) as checkpoints:
        checkpoints.save(1, force=True)
    with ckptfs.Checkpointer(run, state=[1]) as checkpoints:
        checkpoints.save(1, force=True)
        with pytest.raises(Refused):
            while True:
                checkpoints.save(2)  # not due
        monkeypatch.undo()
        checkpoints.save(3, force=True)
    assert run.steps() == [3]


def test_a_sigterm_is_saved_although_the_upload_before_failed(run, monkeypatch, caplog):
    def put(*arguments):
        monkeypatch.undo()
        raise Refused("access is denied")

    monkeypatch.setattr(run.connection.saver.store.backend, "put", put)
    with pytest.raises(SystemExit, match="143"), ckptfs.Checkpointer(run, state=[1]) as checkpoints:
        checkpoints.save(1, force=True)
        signal.raise_signal(signal.SIGTERM)
        checkpoints.save(2)
    assert run.steps() == [2]
    assert "access is denied" in caplog.text


def test_it_warns_once_of_an_unknown_metric(run, caplog):
    with ckptfs.Checkpointer(run, state=[1], every_steps=10, keep_best=1, metric="los") as checkpoints:
        for step in range(21, 45):
            checkpoints.save(step)
    assert run.steps() == [21, 30, 40]
    assert [message.partition(":")[0] for message in caplog.messages] == ["nothing is pruned"]


def test_misuse_is_refused(run):
    for options in ({"keep_lats": 3}, {"every": "10m"}, {"every_steps": 0}, {"keep_best": 1}, {"export_every": 60}):
        with pytest.raises(UsageError):
            ckptfs.Checkpointer(run, state={}, **options)
    with pytest.raises(UsageError, match="`with` block"):
        ckptfs.Checkpointer(run, state={}).save(1)


def test_a_forked_worker_still_dies_of_sigterm(run):
    with ckptfs.Checkpointer(run, state={}):
        worker = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
        worker.start()
        worker.join(60)
    assert worker.exitcode == -signal.SIGTERM


def test_a_sigterm_after_the_last_save_is_not_lost(run):
    with pytest.raises(SystemExit, match="143"), ckptfs.Checkpointer(run, state={}):
        signal.raise_signal(signal.SIGTERM)


def test_an_interpreter_that_exits_inside_the_block_finishes_the_upload(run, store):
    script = f"""
import ckptfs, numpy
checkpoints = ckptfs.Checkpointer(ckptfs.open({str(store)!r}, "m"), w=numpy.arange(5e6)).__enter__()
checkpoints.save(1, force=True)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (run.steps(), result.stderr) == ([1], "")


def train(run, seed, after_step=lambda step: None):
    import torch

    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 20)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": torch.default_generator}
    with ckptfs.Checkpointer(run, **objects) as checkpoints:
        for step in range(checkpoints.next_step, 20):
            optimizer.zero_grad()
            model(torch.randn(6, 4)).square().mean().backward()
            after_step(step)  # here the gradients are not applied yet
            optimizer.step()
            scheduler.step()
            checkpoints.save(step)
    return model.state_dict()


def test_torch_that_is_terminated_and_resumed_ends_with_the_same_weights(machine):
    with pytest.raises(SystemExit, match="143"):
        train(machine(), 0, lambda step: step == 7 and os.kill(os.getpid(), signal.SIGTERM))
    assert machine().steps() == [7]
    assert_same(train(machine(), 1), train(machine("whole"), 0))


def test_a_timed_export_loads_without_the_training_code(run, tmp_path):
    import torch

    class OnlyHere(torch.nn.Sequential):
        def forward(self, batch):
            return 2 * super().forward(batch)

    model, batch = OnlyHere(torch.nn.Linear(3, 2), torch.nn.Dropout()), torch.ones(4, 3)
    with ckptfs.Checkpointer(run, model=model, export_every=0, export_options={"args": (batch,)}) as checkpoints:
        assert not checkpoints.save(5)
    assert model.training and model[1].training
    served = torch.export.load(download(run, "m/serving/5", tmp_path / "served") / "model.pt2").module()
    assert served(batch).equal(model.eval()(batch))
