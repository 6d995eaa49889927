"""The Prometheus endpoint of both daemons. Each figure is worked out when it is asked for."""

import functools
import logging
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ckptfs.errors import UsageError

if TYPE_CHECKING:
    from ckptfs.store.log.entries import Entry, Path
    from ckptfs.store.store import Store


class _WarningCounter(logging.Handler):
    """Counts the warnings and errors that are logged."""

    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += 1


def serve(port: int, store: "Store", base: "Path", pending: Callable[[], int], problems: Callable[[], int]) -> None:
    """Start the metrics server. Only the checkpoints below `base` in runs/ are counted."""
    from prometheus_client import CollectorRegistry, Metric, start_http_server
    from prometheus_client.core import CounterMetricFamily as Counter
    from prometheus_client.core import GaugeMetricFamily as Gauge

    from ckptfs.store.log.entries import find

    warnings = _WarningCounter(logging.WARNING)
    logging.getLogger("ckptfs").addHandler(warnings)

    class Figures:
        """Collects the metrics for each scrape."""

        def collect(self) -> Iterator[Metric]:
            yield Gauge("ckptfs_pending_bytes", "Bytes that have yet to be transferred.", pending())
            # After `pending`, for which a mount catches up with the store.
            age = store.backend.now() - _last_saved(find(store.log.state.root, base))
            yield Gauge("ckptfs_last_step_age_seconds", "Time since a checkpoint was last stored.", age)
            yield Gauge("ckptfs_problems", "Errors that have not gone away.", problems())
            yield Counter("ckptfs_errors", "Warnings and errors that were logged.", warnings.count)
            yield Counter("ckptfs_cache_hits", "Chunks that were read from the cache on disk.", store.cache.hits)
            yield Counter("ckptfs_fetched_bytes", "Bytes of chunks read from the store.", store.fetched_bytes)
            yield Counter("ckptfs_sent_bytes", "Bytes of chunks written to the store.", store.sender.sent_bytes)

    registry = CollectorRegistry()
    registry.register(Figures())
    try:
        start_http_server(port, "127.0.0.1", registry)
    except OSError as error:
        raise UsageError(f"cannot serve metrics on port {port}: {error.strerror}") from error


@functools.lru_cache(1)
def _last_saved(top: "Entry | None") -> float:
    from ckptfs.store.log.entries import File, walk

    files = (entry for _, entry in (walk(top) if top else ()) if isinstance(entry, File))
    return max((file.saved for file in files if file.content.format and not file.content.truncated), default=math.nan)
