import random

import pytest

from ckptfs.adapters.sources import BytesSource
from ckptfs.store.log.entries import Content, File, find, walk
from ckptfs.writing.saver import Saver
from ckptfs.writing.transaction import commit
from tests.external_buckets import ExternalBucket
from tests.store.test_collector import before_first
from tests.storing import read_all, save


def names(root):
    return sorted("/".join(path) for path, entry in walk(root) if isinstance(entry, File))


def test_a_transaction_that_loses_the_race_is_built_again_on_the_newer_tree(connect):
    store, other = connect(), connect()
    save(store, a=b"a")

    def remove_all(transaction):
        found = names(transaction.root)
        transaction.remove(*((name,) for name in found))
        return found

    before_first(store, "create", "/log/", lambda: save(other, b=b"b"))
    assert commit(store, remove_all) == ["a", "b"]
    assert read_all(connect()) == {}


def test_nothing_is_committed_for_no_edits_or_after_an_error(connect):
    store = connect()
    save(store, a=b"a")

    def fail(transaction):
        transaction.remove(("a",))
        raise KeyError

    commit(store, lambda transaction: None)
    with pytest.raises(KeyError):
        commit(store, fail)
    assert store.log.refresh().number == 1


def test_edits_see_each_other_and_hide_external_objects_without_deleting_them(connect, server, bucket):
    external, store = ExternalBucket(server, bucket), connect()
    external.put({"m/1/x": b"x", "m/2": b"2", "m/3": b"3"})
    before = external.objects()
    save(store, own=b"own")

    def build(transaction):
        transaction.remove(("m", "1"))
        assert names(transaction.root) == ["m/2", "m/3", "own"]
        transaction.move(("own",), ("m", "2"))
        return names(transaction.root), names(transaction.own_root)

    assert commit(store, build, scope=("m",)) == (["m/2", "m/3"], ["m/2"])
    commit(store, lambda transaction: transaction.remove(("m", "2")), scope=("m",))
    assert names(connect().runs(newest=True)) == ["m/3"]
    assert external.objects() == before


def test_a_version_that_was_never_uploaded_cannot_be_reused(connect):
    store = connect()
    save(store, a=b"a")
    versions = find(store.runs(), ("a",)).content, Content(b"id", 1)
    assert commit(store, lambda transaction: [transaction.reuse(each) for each in versions]) == [True, False]


def test_an_append_goes_after_a_rival_append_and_does_not_send_the_start_again(connect):
    start, store, other = random.Random(0).randbytes(1 << 20), connect(), connect()

    def append(store, data):
        Saver(store).append(("log",), BytesSource(data), lambda: store.runs(newest=True), lambda transaction: None)

    append(connect(), start)
    before_first(store, "create", "/log/", lambda: append(other, b"theirs"))
    append(store, b"ours")
    assert store.sender.sent_bytes < 1000
    assert read_all(connect()) == {"log": start + b"theirs" + b"ours"}
