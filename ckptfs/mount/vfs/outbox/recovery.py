"""Taking over the spools that dead daemons left in the cache."""

import logging
from contextlib import ExitStack

from ckptfs.mount.vfs.outbox.change_queue import ChangeQueue
from ckptfs.mount.vfs.outbox.journal import Journal
from ckptfs.mount.vfs.outbox.losses import Losses
from ckptfs.store.store import Store
from ckptfs.writing.drafts.spool import Spool

log = logging.getLogger(__name__)


def recover_spools(store: Store, own: Spool, queue: ChangeQueue, losses: Losses) -> None:
    """Queue the uncommitted changes to this store that are in the spools beside `own`."""
    for spool in own.orphans():
        with ExitStack() as unlock:  # after a failure, so that the next try can take it
            unlock.callback(spool.close, keep=True)
            journal = Journal(spool, store)
            unlock.callback(journal.close, keep=True)
            tickets = journal.recover(losses)
            unlock.pop_all()
        if tickets:
            log.info("publishing %d changes that an earlier run left in the spool", len(tickets))
            queue.add_recovered(tickets)
        else:
            journal.close(keep=tickets is None)
