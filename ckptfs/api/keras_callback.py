"""A Checkpointer for `model.fit`."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import keras

from ckptfs.api.checkpointer import Checkpointer, step_to_resume
from ckptfs.api.keras.models import held_optimizers
from ckptfs.api.keras.optimizers import nested, settings
from ckptfs.api.run import Run
from ckptfs.api.state.frameworks import is_keras_optimizer
from ckptfs.errors import UsageError

_COMPILED = "compiled_settings"


class KerasCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Saves the model and its optimizers, and resumes `fit` at the batch where it stopped.

    A step is a count of batches. It takes the options and further objects of a Checkpointer.
    """

    def __init__(self, run: Run, **options: Any) -> None:
        super().__init__()
        if keras.backend.backend() not in ("tensorflow", "torch"):
            raise UsageError("KerasCallback needs the TensorFlow or the torch backend")
        self._run, self._options = run, options
        self._block = ExitStack()

    def on_train_begin(self, logs: Any = None) -> None:
        self._block.close()  # Keras tells no callback when `fit` fails
        objects = {"model": self.model, "optimizer": self.model.optimizer}
        given = set(map(id, [*objects.values(), *self._options.values()]))
        if others := {name: it for name, it in held_optimizers(self.model).items() if id(it) not in given}:
            objects["optimizers"] = others
        if keras.backend.backend() == "torch" and id(generator := sys.modules["torch"].default_generator) not in given:
            objects["torch_rng"] = generator  # dropout draws from it
        given_optimizers = {name: it for name, it in self._options.items() if is_keras_optimizer(it)}
        own = {"optimizer": self.model.optimizer} if self.model.optimizer else {}
        self._compiled = self._check_compiled({**others, **given_optimizers, **own})
        self._checkpoints = self._block.enter_context(Checkpointer(self._run, **objects, **self._options))
        callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        if fit := next((frame for frame in callers if frame.f_code.co_name == "fit"), None):
            self._checkpoints.sigterm.defer_only_within(fit, self._block.close)
        saved = self._checkpoints.metadata
        self._step = self._saved_step = max(self._checkpoints.next_step - 1, 0)
        self._epoch = saved.get("epoch", 0)
        self._resume_at: int | None = saved.get("batch")  # in that epoch
        self._metrics: dict[str, Any] = {}
        self._train = self.model.train_function
        self.model._initial_epoch = self._epoch  # as Keras' own BackupAndRestore does
        self._block.callback(setattr, self.model, "_initial_epoch", None)
        self._block.callback(setattr, self.model, "train_function", self._train)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.model._initial_epoch = None  # Keras has read it, and a `fit` that fails must not leave it to the next
        self._epoch, self._batch = epoch, self._resume_at or 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Saves or resumes here, where other callbacks have finished with the batch and the epoch before."""
        if self._resume_at is None:
            if self._is_unsaved:
                is_ranked = bool(self._metrics and self._checkpoints.policy.keep_best)
                self._save(is_ranked, epoch=self._epoch, batch=batch)
        elif batch >= self._resume_at:
            self._resume()
        else:  # the last batch before the saved one is trained and then undone, so that the epoch has metrics
            is_last = batch + self.model.steps_per_execution >= self._resume_at
            self.model.train_function = self._train if is_last else self._pass_over

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._resume_at is None:
            self._step, self._batch, self._metrics = self._step + batch + 1 - self._batch, batch + 1, {}

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._resume_at is not None:
            self._resume()
        self._metrics = dict(logs or {})

    def on_train_end(self, logs: Any = None) -> None:
        with self._block:
            if self._is_unsaved:
                self._save(True, epoch=self._epoch + 1)

    @property
    def _is_unsaved(self) -> bool:
        return self._step > self._saved_step or bool(self._metrics)

    def _check_compiled(self, optimizers: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """The settings that each optimizer began the run with. A resume would undo a `compile` with others."""
        is_enabled = self._options.get("enabled", True)
        step = None
        if is_enabled:
            with self._run.join() as team:
                step = step_to_resume(self._run, self._options.get("resume_from"), team)
        saved = {} if step is None else self._run.metadata(step)
        # Steps of the first release record only the rate.
        began = saved.get(_COMPILED) or {"optimizer": {"learning_rate": saved.get("compiled_learning_rate")}}
        compiled = {}
        for name, optimizer in optimizers.items():
            ours = {key: value for each in nested(optimizer) for key, value in settings(each).items()}
            theirs = dict(began.get(name, {}))
            if isinstance(rate := nested(optimizer)[-1].get_config().get("learning_rate"), float):  # not a schedule
                ours["learning_rate"], theirs["learning_rate"] = rate, theirs.get("learning_rate") or rate
            compiled[name] = {key: theirs.get(key, value) for key, value in ours.items()}
            changed = [key for key in ours if ours[key] != compiled[name][key]]
            # One that has trained may have been changed by a callback.
            if changed and not int(nested(optimizer)[-1].iterations):
                key = changed[-1]
                old, new = (f"{it:g}" if isinstance(it, float) else it for it in (theirs[key], ours[key]))
                raise UsageError(
                    f"the run {self._run.model!r} began with the {key.replace('learning_', 'learning ')} {old}, and a "
                    f"resume would replace your {new}: `load` the model from it, and give this phase a run of its own"
                )
        return compiled

    def _resume(self) -> None:
        """Loads again, since reaching the place has changed things: a callback may have lowered the learning rate."""
        self._run.load(self._step, **self._checkpoints.objects)
        self.model.train_function, self._resume_at = self._train, None

    def _save(self, force: bool, **place: int) -> None:
        metadata = {**place, "metrics": self._metrics, _COMPILED: self._compiled}
        try:
            if self._checkpoints.save(self._step, force=force, metadata=metadata):
                self._saved_step = self._step
        except BaseException:
            self._block.__exit__(*sys.exc_info())
            raise

    def _pass_over(self, batches: Any) -> dict[str, Any]:
        """TensorFlow's trainer gives an iterator, and torch's the batches themselves."""
        for _ in range(self.model.steps_per_execution if isinstance(batches, Iterator) else 0):
            next(batches)
        return {}
