"""`--delete`: removes from the store the files that were synced from here and are now gone."""

import math
import time
from collections.abc import Collection

from ckptfs.catalog.end_markers import is_unfinished_marker
from ckptfs.daemon.local_files import NotReady
from ckptfs.daemon.push.backlog import Backlog
from ckptfs.daemon.push.local_steps import StepFinder
from ckptfs.daemon.push.losses import is_damaged
from ckptfs.daemon.push.transfer import remove_emptied
from ckptfs.store.log.edits import Remove
from ckptfs.store.log.entries import Directory, Path, find, pack_path
from ckptfs.store.store import Store
from ckptfs.writing.conflicts import is_pinned
from ckptfs.writing.transaction import Transaction, commit

_LULL = 1.0


def deletes_due(backlog: Backlog, settle: float) -> float:
    """Return when to apply local deletes: late enough to see that `rm -r` has ended, and what it left."""
    times = backlog.gone.values()
    return max(min(times) + settle, max(times) + _LULL) if times else math.inf


def is_safe(backlog: Backlog, local: StepFinder, stored: StepFinder, root: Directory) -> bool:
    """Return False if the deletes look like an accident: the directory is empty, unreadable or has no stored step."""
    files = backlog.files_below([backlog.scanner.base])
    if backlog.scanner.problems or not files:
        return False
    if not any(map(stored.owner, backlog.gone)):
        return True
    for listing in filter(None, dict.fromkeys(map(local.owner, files))):
        step = local.step(listing)
        try:
            if all(_is_stored(backlog, root, path) for path in backlog.files_below(step.paths)) and step.complete:
                return True
        except NotReady:
            continue
    return False


def _is_stored(backlog: Backlog, root: Directory, path: Path) -> bool:
    """Whether the store has a local file whole, and not just an older one that it has gone back to."""
    entry, pending = find(root, path), backlog.pending.get(path)
    if not entry or is_damaged(backlog.store, entry):
        return False
    return not pending or bool(backlog.ledger.get(path)) or entry.mtime_ns >= pending.version.mtime_ns


def delete_markers(store: Store, backlog: Backlog) -> None:
    """Remove NeMo's markers once they are gone here, even without `--delete`: they keep their steps incomplete."""
    if markers := [path for path in backlog.gone if is_unfinished_marker(path[-1])]:
        delete(store, backlog, markers)


def delete(store: Store, backlog: Backlog, gone: Collection[Path]) -> list[Path]:
    """Remove files that are gone locally, except those that are pinned or that another machine has changed."""

    def build(transaction: Transaction) -> list[Path]:
        found = ((path, backlog.ledger.get(path), find(transaction.own_root, path)) for path in gone)
        removed = [path for path, ours, it in found if ours and ours.version.matches(it) and not is_pinned(it)]
        transaction.add_own(*(Remove(pack_path(path), time.time_ns()) for path in removed))
        remove_emptied(transaction, removed, backlog.scanner)
        return removed

    removed = commit(store, build)
    backlog.settle({}, {}, gone)
    return removed
