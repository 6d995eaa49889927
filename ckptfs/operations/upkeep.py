"""What a long-running writer does between its saves: prune old steps, and free their space."""

import functools
import logging
import time
from collections.abc import Callable
from concurrent import futures

from ckptfs.catalog.models import Models
from ckptfs.operations import pruning
from ckptfs.operations.retention import Policy
from ckptfs.store.store import Store
from ckptfs.store.unattended import UnattendedCollector
from ckptfs.system.threads import run_in_thread

log = logging.getLogger(__name__)

_PRUNE_SECONDS = 300.0  # steps also expire by growing older, with no save; each check costs requests
_COLLECT_SECONDS = 1.0


class Upkeep:
    """Prunes a model and collects garbage, each when it is due. With `nested`, it prunes the models below it too."""

    def __init__(self, store: Store, models: Models, model: str, policy: Policy, nested: bool = False) -> None:
        self._store, self._models, self._model, self._policy, self._nested = store, models, model, policy, nested
        self._collector = UnattendedCollector(store)
        self._collecting: futures.Future[None] | None = None
        self._prune_at = self._collect_at = 0.0
        self._warn_once = functools.cache(lambda problem: log.warning("%s", problem))

    def step_stored(self) -> None:
        """Make pruning due at once."""
        self._prune_at = 0.0

    def prune(self) -> list[str]:
        """Apply the policy if that is due, and return the names of the steps that were removed."""
        if time.monotonic() < self._prune_at or self._policy.keeps_everything:
            return []
        verdicts = pruning.carry_out(self._store, self._models, self._model, self._policy, nested=self._nested)
        if problem := pruning.metric_problem(verdicts, self._policy):
            self._warn_once(f"nothing is pruned: {problem}")
        for note in pruning.idle_rules(verdicts, self._policy):
            self._warn_once(note)
        self._prune_at = time.monotonic() + _PRUNE_SECONDS
        return [verdict.name for verdict in verdicts if not verdict.reason]

    def collect(self, on_error: Callable[[Exception], None]) -> None:
        """Start a garbage collection in the background, if one is due. It is safe to exit while it runs."""

        def run() -> None:
            try:
                self._collector()
            except Exception as error:
                on_error(error)

        if time.monotonic() >= self._collect_at and (self._collecting is None or self._collecting.done()):
            self._collect_at = time.monotonic() + _COLLECT_SECONDS
            self._collecting = run_in_thread(run)

    def close(self) -> None:
        """Wait for a collection that is under way."""
        if self._collecting:
            futures.wait([self._collecting])
