"""One commit for the files of several processes, each of which has uploaded its own."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ckptfs.errors import UsageError
from ckptfs.store.data.upload import Manifest, Stale, Upload
from ckptfs.store.log.edits import Put
from ckptfs.store.log.entries import Path
from ckptfs.store.store import Scope, Store
from ckptfs.writing.transaction import Transaction, commit


class Share(NamedTuple):
    """One process's part of the commit. It has no bytes of any file, and grows only with the number of chunks."""

    store_id: str
    manifest: Manifest
    puts: Sequence[Put]
    holds: Sequence[str] = ()


# Gives all processes' shares to the function in one of them, and returns its result in each.
Gather = Callable[[Share, Callable[[list[Share]], bool]], bool]


def commit_jointly(
    store: Store,
    gather: Gather,
    upload: Upload,
    puts: Sequence[Put],
    build: Callable[[Transaction, Sequence[Put]], object],
    scope: Path | Scope,
    holds: Sequence[str] = (),
) -> None:
    """Have one process commit every finished `upload`, with what `build` makes of all `puts`, and end all `holds`.

    Raises Stale in each process that has to call again with a new upload: in all of them, unless it is known here
    already, in which case the others go on waiting.
    """
    upload.recheck(store.log.state)
    joint = store.upload()

    def commit_all(shares: list[Share]) -> bool:
        if any(share.store_id != store.id for share in shares):
            raise UsageError(f"the ranks have opened different stores: {store.backend.url} must be one that all share")
        for share in shares:
            joint.adopt(share.manifest)
        every = [put for share in shares for put in share.puts]

        def build_all(transaction: Transaction) -> None:
            build(transaction, every)
            transaction.end_holds(*(hold for share in shares for hold in share.holds))

        store.log.refresh()  # the others may rely on commits that are not known here yet
        try:
            commit(store, build_all, scope, [joint])
        except Stale:
            return False
        return True

    if not gather(Share(store.id, upload.manifest(), puts, holds), commit_all):
        raise Stale
