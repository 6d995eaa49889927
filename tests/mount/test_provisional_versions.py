"""A mount keeps the version of a file that it showed before the upload. All that is done with it later must work."""

import os
import random

from ckptfs.adapters.layout import Layout
from ckptfs.mount.vfs.outbox.journal import Journal, QueuedChange
from ckptfs.mount.vfs.outbox.losses import Losses
from ckptfs.mount.vfs.outbox.pending_file import PendingFile
from ckptfs.store.log.edits import Put
from ckptfs.store.log.entries import File, find
from ckptfs.writing.cutting import new_content
from ckptfs.writing.drafts.draft import Draft, FrozenDraft, Revision, StoredVersion
from ckptfs.writing.drafts.ranges import RangeMap
from ckptfs.writing.drafts.spool import Spool
from ckptfs.writing.saver import Saver
from ckptfs.writing.transaction import commit
from tests.storing import read_all

DATA = random.Random(0).randbytes(300_000)


def test_links_and_edits_of_a_file_that_stays_open_after_its_save_survive_a_crash(mount, proxy, connect):
    here = mount("--write-back", endpoint=proxy.endpoint)
    with open(here.runs / "file", "w+b", buffering=0) as file:
        file.write(DATA)
        os.fsync(file.fileno())
    with open(here.runs / "file", "rb") as held:
        os.link(here.runs / "file", here.runs / "stored link")
        here.flush()
        assert held.read() == DATA
        proxy.fault = lambda request: "503" if request.kind == "PUT log" else None
        os.link(here.runs / "file", here.runs / "queued link")
        with open(here.runs / "file", "r+b") as file:
            file.write(b"edit")
    here.kill()
    proxy.recover()
    here.start().flush()
    assert read_all(connect()) == {"stored link": DATA, "queued link": DATA, "file": b"edit" + DATA[4:]}


def test_the_journal_records_the_pieces_of_versions_that_were_provisional(connect):
    store = connect()
    spool = Spool.create(store.cache_dir)
    journal, draft = Journal(spool, store), Draft(spool, FrozenDraft(), None)
    draft.write(0, DATA)
    first = PendingFile(draft.freeze(), Layout(), new_content(len(DATA), Layout()))
    before = hash(first.content)
    upload = first.stage(store, Saver(store).lineage, ("a",), store.upload(), store.runs)
    commit(store, lambda transaction: transaction.put(("a",), File(first.content, 0o644, 0)), uploads=[upload])
    stored = find(store.runs(), ("a",)).content
    assert stored.pieces and hash(first.content) == before

    backing = StoredVersion(first.content, store.open(first.content))
    revision = Revision(FrozenDraft(len(DATA), RangeMap([(0, len(DATA), backing)])), first.content)
    second = PendingFile(revision, Layout(), new_content(len(DATA), Layout()))
    link, edit = (Put(b"b", 0, File(each.content, 0o644, 0)) for each in (first, second))
    journal.accept([QueuedChange(link), QueuedChange(edit, save=second)], delayed=True)

    (ticket,) = journal.recover(Losses(store.cache_dir))
    journal.close(keep=False)
    assert ticket.changes[0].edit.entry.content == ticket.saves[0].revision.previous == stored
    assert ticket.saves[0].revision.data.read(0, len(DATA)) == DATA
