"""Taking over the spools that dead daemons left in the cache."""

import logging
from contextlib import ExitStack

from ckptfs.mount.vfs.outbox.change_queue import ChangeQueue
from ckptfs.mount.vfs.outbox.journal import Journal
from ckptfs.mount.vfs.outbox.losses import Losses
from ckptfs.store.store import Store
from ckptfs.writing.drafts.spool import Spool
from ckptfs.writing.holding import Holders

log = logging.getLogger(__name__)


def recover_spools(store: Store, own: Spool, queue: ChangeQueue, losses: Losses, holders: Holders) -> None:
    """Queue the uncommitted changes to this store that are in the spools beside `own`."""
    for spool in own.orphans():
        with ExitStack() as unlock:  # after a failure, so that the next try can take it
            unlock.callback(spool.close, keep=True)
            journal = Journal(spool, store)
            unlock.callback(journal.close, keep=True)
            tickets = journal.recover(losses)
            if tickets is not None:
                losses.set_stranded(spool.path, None)
            elif not losses.is_stranded(spool.path):
                _report_stranded(store, journal, losses)
            unlock.pop_all()
        if tickets is not None:
            holders.inherit(spool.name, journal)
        if tickets:
            log.info("publishing %d changes that an earlier run left in the spool", len(tickets))
            queue.add_recovered(tickets)
        else:
            journal.close(keep=tickets is None)


def _report_stranded(store: Store, journal: Journal, losses: Losses) -> None:
    """Tell the user of saves for a store that was at this address before."""
    spool = journal.spool.path
    try:
        if not (folder := journal.lay_out_stranded()):
            return
        cure = f"copy what you want of {folder} into runs/, and delete {spool}"
    except OSError as error:
        cure = f"mount again to get them as files, which failed in {spool}: {error.strerror}"
    problem = f"{store.backend.url} was emptied or replaced, so saves that an earlier mount left are not published"
    losses.set_stranded(spool, f"{problem}: bring that store back, or {cure}")
