"""Collecting from daemons and Checkpointers: one of them in each period, and out of the way of its own saves.

Run as a module, this is the process that collects a large store.
"""

import json
import logging
import math
import os
import signal
import subprocess
import sys
import threading

from ckptfs.errors import CkptfsError
from ckptfs.store.backends.interface import ROOT
from ckptfs.store.collector import collect
from ckptfs.store.log.settings import grace_of
from ckptfs.store.store import Store, open_store

log = logging.getLogger(__name__)

ELECTIONS = f"{ROOT}elections/"

_MIN_PERIOD, _MAX_PERIOD = 2.0, 3600.0
_ORPHAN_AGE = 86400.0  # a sweep makes the uploads under way start again, so it should find none


class UnattendedCollector:
    """Collects from a long-lived process, in a store that it writes to, if it wins the period's election.

    A call costs nothing until a collection is due, and then a loser one request. A store of format 1 is left as it is.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last = -math.inf

    def __call__(self) -> None:
        store = self._store
        now, state = store.backend.now(), store.log.state
        period = min(max(grace_of(state.settings), _MIN_PERIOD), _MAX_PERIOD)
        if not (store.prepared and state.is_chained) or now - max(self._last, state.collected) < period:
            return
        can_wait = self._last == -math.inf and not (state.history or state.holds)  # as for a new job's many writers
        self._last = now
        if not can_wait and self._wins(int(now - now % period)):
            is_small = store.log.index.is_small
            if freed := collect(store, orphan_age=_ORPHAN_AGE).freed_bytes if is_small else _collect_apart(store):
                log.info("collected %d bytes", freed)

    def _wins(self, period_start: int) -> bool:
        """Whoever creates the period's object collects. Safety does not rest on it: collectors may overlap."""
        backend, key = self._store.backend, f"{ELECTIONS}{period_start:012}"
        if backend.get(key) is not None:
            return False
        self._store.start_preparing().result()  # nothing is written to a store that was emptied
        if won := backend.create(key, b""):
            for earlier in [item.key for item in backend.list(ELECTIONS) if item.key < key]:
                backend.delete(earlier)
        return won


def _collect_apart(store: Store) -> int:
    """Collect in a child process, which shares neither the interpreter nor the writer's lock, and frees its memory."""
    path = os.pathsep.join(sys.path)
    environment = {**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}
    command, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, cwd="/") as child:
        assert child.stdin and child.stdout
        child.stdin.write(json.dumps(store.opened_with).encode() + b"\n")
        child.stdin.flush()
        answer = child.stdout.read()
    if not answer:
        raise CkptfsError(f"nothing was collected, because the collector's process ended with {child.returncode}")
    if isinstance(result := json.loads(answer), str):
        raise CkptfsError(result)
    return int(result)


def _main() -> None:
    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)  # a collection may be cut off at any point

    os.nice(10)  # in the parent's session, since Linux weighs it only within one
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    arguments = json.loads(sys.stdin.readline())
    threading.Thread(target=end_with_parent, daemon=True).start()
    result: int | str
    try:
        store = open_store(**arguments)
        result = collect(store, orphan_age=_ORPHAN_AGE).freed_bytes
        store.close()
    except CkptfsError as error:
        result = str(error)
    print(json.dumps(result), flush=True)
    os._exit(0)


if __name__ == "__main__":
    _main()
