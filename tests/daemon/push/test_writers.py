"""Real training loops, with their own rotation, under the daemon, while a second machine loads `latest`."""

import shutil
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from ckptfs.errors import NotFound
from ckptfs.operations.view import view_of
from tests.servers import wait_until
from tests.syncing import local_files, stored_files, sync_daemon, write

STEPS = 5
PAUSES = {2: 0.7, 3: 0.3}  # after these saves; the others follow one another at once


@pytest.fixture
def job(tmp_path):
    return tmp_path / "job"


@pytest.fixture
def watched(job, server, url, connect, tmp_path):
    """Runs the daemon around a loop. Then `check(path, number)` gets each `latest`, as it was when it was seen."""

    @contextmanager
    def watched(check, *flags):
        store, seen, stopped = connect(), {}, threading.Event()

        def poll():
            store.log.refresh()
            view = view_of(store)
            try:
                step = view.step("m")
            except NotFound:
                return
            seen.setdefault(step.collected.digest, (view.runs, step.loader_path[1:], step.number))

        def keep_polling():
            while not stopped.wait(0.02):
                poll()

        poller = threading.Thread(target=keep_polling)
        with sync_daemon(
            tmp_path / "daemon", job, url, "--model=m", "--endpoint-url", server.endpoint, *flags
        ) as daemon:
            poller.start()
            try:
                yield
                wait_until(lambda: seen)
                daemon.stop()
            finally:
                stopped.set()
                poller.join()
        poll()
        assert "WARNING" not in daemon.log
        assert stored_files(store).items() >= local_files(job).items()
        assert list(seen.values())[-1][2] in (STEPS, None)
        for index, (root, path, number) in enumerate(seen.values()):
            write(tmp_path / f"seen-{index}", stored_files(store, root=root))
            check(tmp_path.joinpath(f"seen-{index}", *path), number)

    return watched


def test_torch_overwriting_one_file(job, watched):
    import torch

    def check(path, _):
        state = torch.load(path)
        assert (state["model"]["w"] == state["step"]).all()

    with watched(check):
        job.mkdir()
        for step in range(1, STEPS + 1):
            torch.save({"model": {"w": torch.full([2_000_000], float(step))}, "step": step}, job / "last.pt")
            time.sleep(PAUSES.get(step, 0))


def test_safetensors_beside_torch_with_old_steps_deleted(job, watched, connect):
    import safetensors.torch
    import torch

    def check(path, number):
        assert (safetensors.torch.load_file(path / "model.safetensors")["w"] == number).all()
        assert (torch.load(path / "optimizer.pt")["moment"] == -number).all()

    with watched(check, "--delete", "--settle=1s"):
        for step in range(1, STEPS + 1):
            (directory := job / f"step-{step}").mkdir(parents=True)
            safetensors.torch.save_file({"w": torch.full([2_000_000], float(step))}, directory / "model.safetensors")
            torch.save({"moment": torch.full([2_000_000], -float(step))}, directory / "optimizer.pt")
            shutil.rmtree(job / f"step-{step - 2}", ignore_errors=True)
            time.sleep(PAUSES.get(step, 0))
    assert stored_files(connect()) == local_files(job)


def test_trainer(job, watched):
    import torch
    import transformers

    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1)
    model, weights = transformers.GPT2LMHeadModel(config), {}

    class Recorder(transformers.TrainerCallback):
        def on_save(self, args, state, control, **others):
            weights[state.global_step] = model.transformer.wte.weight.clone()
            time.sleep(PAUSES.get(state.global_step, 0))

    def check(path, number):
        assert transformers.GPT2LMHeadModel.from_pretrained(path).transformer.wte.weight.equal(weights[number])
        assert transformers.TrainerState.load_from_json(path / "trainer_state.json").global_step == number
        assert torch.load(path / "optimizer.pt")["state"][0]["step"] == number

    arguments = transformers.TrainingArguments(
        job, max_steps=STEPS, save_steps=1, save_total_limit=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    data = [{"input_ids": [1, 2], "labels": [1, 2]}] * 8
    with watched(check):
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Recorder()]).train()


def test_keras(job, watched):
    import keras

    model, weights = keras.Sequential([keras.Input([4]), keras.layers.Dense(2)]), {}
    model.compile("sgd", "mse")

    def rotate(epoch, logs):
        weights[epoch + 1] = model.get_weights()[0]
        (job / f"epoch-{epoch - 1}.weights.h5").unlink(missing_ok=True)
        (job / f"epoch-{epoch - 1}.keras").unlink(missing_ok=True)
        time.sleep(PAUSES.get(epoch + 1, 0))

    def check(path, number):
        loaded = keras.models.load_model(path.with_name(f"epoch-{number}.keras"))
        np.testing.assert_array_equal(loaded.get_weights()[0], weights[number])
        loaded.load_weights(path.with_name(f"epoch-{number}.weights.h5"))
        np.testing.assert_array_equal(loaded.get_weights()[0], weights[number])

    callbacks = [
        keras.callbacks.CSVLogger(job / "history.csv"),
        keras.callbacks.ModelCheckpoint(job / "epoch-{epoch}.keras"),
        keras.callbacks.ModelCheckpoint(job / "epoch-{epoch}.weights.h5", save_weights_only=True),
        keras.callbacks.LambdaCallback(on_epoch_end=rotate),
    ]
    with watched(check):
        job.mkdir()
        model.fit(np.ones((2, 4)), np.ones((2, 2)), epochs=STEPS, callbacks=callbacks, verbose=0)


def test_tensorflow(job, watched):
    import tensorflow as tf

    variable = tf.Variable(tf.zeros([500_000]))
    checkpoint = tf.train.Checkpoint(w=variable)

    def check(path, number):
        # The pointer goes with the step that it names by then, which may be a later one. It is never ahead.
        assert tf.train.latest_checkpoint(path.parent) or not (path.parent / "checkpoint").exists()
        checkpoint.restore(str(path)).assert_consumed()
        assert (variable.numpy() == number).all()

    with watched(check):
        manager = tf.train.CheckpointManager(checkpoint, job, max_to_keep=2)
        for step in range(1, STEPS + 1):
            variable.assign(tf.fill([500_000], float(step)))
            manager.save()
            time.sleep(PAUSES.get(step, 0))
