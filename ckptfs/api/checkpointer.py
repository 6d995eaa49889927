"""Saves a training loop's state when it is due, without making the loop wait for the store."""

import functools
import logging
import math
import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Literal

from ckptfs.api import capture, loads, serving, teams
from ckptfs.api.background import Background
from ckptfs.api.run import Run, is_restorable
from ckptfs.api.sigterm import Sigterm
from ckptfs.api.state.buffers import Buffer
from ckptfs.catalog.latest import choose
from ckptfs.catalog.resuming import one_line
from ckptfs.catalog.step import Step
from ckptfs.errors import CannotResume, Damaged, NotFound, UsageError
from ckptfs.operations.retention import Policy
from ckptfs.operations.rollback import rewinding
from ckptfs.operations.upkeep import Upkeep

log = logging.getLogger(__name__)

DEFAULT_EVERY = 600.0
_TERMINATED = 128 + signal.SIGTERM


class Checkpointer:
    """Use it in a `with` block, which restores the objects from the latest step and, at its end, waits for the upload.

    A save is due `every` so many seconds, or at each multiple of `every_steps`; with neither, every ten minutes. The
    `keep_` rules, `metric` and `mode` are those of `ckptfs prune`. `export_every` is in seconds, and exports the object
    named `model` with `export_options`, as `Run.export` does. `resume_from` rewinds the run to that step, once: a job
    that starts again with the same value resumes from what was saved since.
    """

    def __init__(
        self,
        run: Run,
        *,
        every: float | None = None,
        every_steps: int | None = None,
        enabled: bool = True,
        resume_from: int | None = None,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_every_hours: float | None = None,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: Literal["min", "max"] = "min",
        keep_younger: float | None = None,
        export_every: float | None = None,
        export_options: Mapping[str, Any] | None = None,
        **objects: Any,
    ) -> None:
        for name, seconds in (("every", every), ("export_every", export_every)):
            if seconds is not None and not (isinstance(seconds, int | float) and seconds >= 0):
                raise UsageError(f"{name} is a number of seconds, not {seconds!r}")
        if every_steps is not None and not (isinstance(every_steps, int) and every_steps > 0):
            raise UsageError(f"every_steps must be a whole number of 1 or more, not {every_steps!r}")
        capture.check_names(objects)
        for name, value in objects.items():
            if not is_restorable(value):  # a misspelled option ends up here too
                raise UsageError(f"{name!r} is no option, and a {type(value).__name__} cannot be restored in place")
        self._export_options = dict(export_options or {})
        if export_every is not None:
            serving.check(objects.get("model"), self._export_options)
        self.policy = Policy(keep_last, keep_every, keep_every_hours, keep_best, metric, mode, keep_younger)
        self.run, self.enabled, self.objects = run, enabled, objects
        self._saves = _Timer(DEFAULT_EVERY if every is None and every_steps is None else every)
        self._exports = _Timer(export_every)
        self._every_steps = every_steps
        self._resume_from = None if resume_from is None else capture.step_number(resume_from)
        self.next_step = 0  # the one after the restored step
        self.metadata: dict[str, Any] = {}  # of the restored step
        self._last_step = 0
        self._buffer = Buffer()
        self._block = ExitStack()
        self._team: teams.Team | None = None
        self._upload = Background()
        self.sigterm = Sigterm()
        self._warn = functools.cache(lambda message: log.warning("%s", message))  # each once
        self._loads: loads.Loads | None = None
        self._has_diverged = False
        self._pid = 0

    def __enter__(self) -> "Checkpointer":
        if self.enabled:
            with ExitStack() as block:
                team = block.enter_context(self.run.join())
                if (step := step_to_resume(self.run, self._resume_from, team)) is not None:
                    with teams.together(team, "load"):
                        self.run.load_with(team, step, self.objects)
                        self._last_step, self.next_step, self.metadata = step, step + 1, self.run.metadata(step)
                self._team, self._block = team, block.pop_all()
            connection = self.run.connection
            self._upkeep = Upkeep(connection.saver.store, connection.models, self.run.model, self.policy)
            self._loads = loads.Loads(connection.saver.store.backend.url, self.run.model, self.objects, self._loaded)
            self._saves.restart()
            self._exports.restart()
            self.sigterm.catch()
        self._pid = os.getpid()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._pid != os.getpid():
            return
        try:
            # Other ranks may not get here if this one has failed.
            (self._upload.wait if kind else self.wait)()
        finally:
            self._pid, self._buffer, self._loads, self._team = 0, Buffer(), None, None
            self._block.close()
            self.sigterm.release()
        if self.sigterm.received and kind is None:
            raise SystemExit(_TERMINATED)

    def save(self, step: int, *, force: bool = False, metadata: Mapping[str, Any] | None = None) -> bool:
        """Call it at each step, where the objects agree with one another. Gives whether it saved.

        It returns once the objects are copied. After a SIGTERM it saves, waits for the upload and raises SystemExit.
        """
        if not self.enabled:
            return False
        if self._pid != os.getpid():
            raise UsageError("a Checkpointer saves only inside its `with` block, and in the process that entered it")
        step, rank = capture.step_number(step), self.run.ranks[0]
        is_round = self._every_steps is not None and step // self._every_steps > self._last_step // self._every_steps
        flags = [force or is_round or self._saves.due, self._exports.due, self.sigterm.received, self._upload.failed]
        if self._team:  # clocks, signals and errors differ among ranks, and all must do the same
            flags = self._team.any_rank(flags)
        due, exporting, stopping, failed = flags
        try:
            if due or exporting or stopping or failed:
                self.wait()
        except Exception as error:
            if not stopping:
                raise
            log.error("the save before the last was not stored: %s", error)  # the last one may be
        self._last_step = step
        if not (due or exporting or stopping):
            return False
        jobs: list[Callable[[], object]] = []
        make_way = self._plan_way(step)
        if due or stopping:
            with teams.together(self._team):
                captured = capture.capture(self.run.target(step), self.objects, metadata, self._team, self._buffer)
            self._saves.restart()
            jobs.append(lambda: self._store(captured, make_way))
        else:
            jobs.append(make_way)
        try:
            if exporting and not stopping:
                self._exports.restart()
                if not rank:
                    files = serving.export(self.objects["model"], self._export_options, self.run.connection.saver.store)
                    jobs.append(lambda: self.run.target(step, for_serving=True).save(files))
        finally:
            self._upload.start(lambda: [job() for job in jobs])
        if stopping:
            self.wait()
            raise SystemExit(_TERMINATED)
        return due

    def wait(self) -> None:
        """Returns when the last save is stored, or raises its error. Under torch.distributed, all ranks call it."""
        with teams.together(self._team):
            self._upload.wait()

    def _loaded(self, step: Step) -> None:
        if step.number is not None:
            self._last_step = min(self._last_step, step.number)

    def _plan_way(self, step: int) -> Callable[[], None]:
        """Rank 0 commits the step, so the other ranks need not wait for it to make way."""
        if not self.run.ranks[0] and self._loads and (loaded := self._loads.earliest()):
            return functools.partial(self._make_way, loaded, step, self._loads.mark())
        return lambda: None

    def _make_way(self, loaded: Step, step: int, settle: Callable[[], None]) -> None:
        """Set the old line aside, if the job has gone back to `loaded` and now saves among the steps after it."""
        connection = self.run.connection
        try:
            if loaded.number is None or loaded.number <= step:
                _report(rewinding.make_way(connection.saver.store, connection.models, loaded, step))
        except (UsageError, Damaged) as error:  # the save matters more
            self._warn(f"the steps after {loaded.name} were not set aside: {error}")
        settle()

    def _store(self, captured: capture.Capture, before: Callable[[], None]) -> None:
        captured.store(before)
        if not (captured.team and captured.team.rank):
            self._upkeep.step_stored()
            if self._leads(captured.target):
                self._upkeep.prune()
            self._upkeep.collect(lambda error: log.warning("space was not freed: %s", error))

    def _leads(self, saved: capture.Target) -> bool:
        """Whether no higher step would be resumed in place of this one. Warns of what a restart would meet."""
        connection, model = self.run.connection, self.run.model
        try:
            timeline = connection.models.timeline(connection.runs(saved.model), model)
        except NotFound:  # it was removed just now
            return False
        choice = choose(timeline, numbered_only=True)
        if choice.diverged and not self._has_diverged and (obstacle := timeline.obstacle(choice.diverged.listing)):
            log.warning("%s", one_line(f"{model}/{choice.diverged.name} {obstacle.reason}"))
        self._has_diverged = bool(choice.diverged)
        highest = choice.diverged or choice.step
        if highest and highest.number is not None and highest.number > saved.step:
            self._warn(
                f"a restart would resume from step {highest.number}: nothing is pruned while the job saves below it. "
                "To go back to an earlier step, give the Checkpointer resume_from=STEP"
            )
            return False
        return True


def step_to_resume(run: Run, resume_from: int | None, team: "teams.Team | None") -> int | None:
    """The step that a job starts from, after any rewind that it asks for. All ranks call it, and get the same."""
    connection, rank = run.connection, run.ranks[0]
    connection.require_writable()
    if resume_from is not None:
        with teams.together(team, "rewind"):
            if not rank:
                number = capture.step_number(resume_from)
                _report(rewinding.rewind_once(connection.saver.store, connection.models, run.model, number))
    with teams.together(team, "resume"):
        step = run.latest()
        if step is None and resume_from is not None:
            raise CannotResume(f"{run.model!r} has no step left to resume from: to start anew, leave out resume_from")
        if step is None and not rank:
            rewinding.forget_rewind(connection.saver.store, run.model)
    if team:  # the job before may store its last step between two ranks' looks
        step = team.main.ask(step, lambda steps: max(steps, key=lambda found: -1 if found is None else found))
    return step


def _report(done: rewinding.Rewound | None) -> None:
    if done and done.set_aside:
        log.warning("%s", one_line(f"went back to {done.latest}: the later steps are now in {done.set_aside}"))


class _Timer:
    def __init__(self, seconds: float | None) -> None:
        self._seconds = math.inf if seconds is None else seconds
        self.restart()

    def restart(self) -> None:
        self._started = time.monotonic()

    @property
    def due(self) -> bool:
        return time.monotonic() - self._started >= self._seconds
