"""What a sync does to the store between uploads: it prunes steps, and frees their space."""

import logging
import time
from concurrent import futures

from ckptfs.catalog.models import Models
from ckptfs.operations import pruning
from ckptfs.operations.retention import Policy
from ckptfs.store.collector import UnattendedCollector
from ckptfs.store.store import Store

log = logging.getLogger(__name__)

_PRUNE_SECONDS = 60.0  # steps age without any save


class Upkeep:
    """Prunes the model and collects garbage, each when it is due."""

    def __init__(self, store: Store, models: Models, model: str, policy: Policy) -> None:
        self._store, self._models, self._model, self._policy = store, models, model, policy
        self._collector = UnattendedCollector(store)
        self._thread = futures.ThreadPoolExecutor(1)
        self._collecting: futures.Future[None] | None = None
        self._prune_at = self._collect_at = 0.0
        self._metric_problem = ""

    def step_stored(self) -> None:
        self._prune_at = 0.0

    def prune(self) -> None:
        if time.monotonic() >= self._prune_at and not self._policy.keeps_everything:
            verdicts = pruning.carry_out(self._store, self._models, self._model, self._policy, nested=True)
            if removed := [verdict.name for verdict in verdicts if not verdict.reason]:
                log.info("pruned from %s: %s", self._model, ", ".join(removed))
            if (problem := pruning.metric_problem(verdicts, self._policy)) and problem != self._metric_problem:
                log.warning("nothing is pruned: %s", problem)
            self._metric_problem, self._prune_at = problem, time.monotonic() + _PRUNE_SECONDS

    def collect(self) -> None:
        """Start a garbage collection in the background, if one is due."""
        done = self._collecting
        if time.monotonic() >= self._collect_at and (done is None or done.done()):
            self._collect_at = time.monotonic() + 1
            self._collecting = self._thread.submit(self._collector)
            if done and (error := done.exception()):
                log.warning("%s", error)

    def close(self) -> None:
        self._thread.shutdown()
