"""What the tests ask of a Run's store."""

import numpy as np

from ckptfs.store.log.entries import File, find, walk


def fetched(run):
    return run.connection.saver.store.chunks.fetched_bytes


def stored(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def head(run):
    return run.connection.saver.store.log.refresh()


def step_of(run, step, model=None):
    return run.connection.models.step(head(run).root, model or run.model, step)


def download(run, path, directory):
    """Copies runs/`path` to a local directory."""
    for names, entry in walk(find(head(run).root, tuple(path.split("/")))):
        if isinstance(entry, File):
            directory.joinpath(*names).parent.mkdir(parents=True, exist_ok=True)
            source = run.connection.saver.contents.open_whole(entry.content)
            directory.joinpath(*names).write_bytes(source.read(0, source.size))
    return directory


def assert_same(ours, theirs, path=""):
    """Equal in type and, for tensors, bit for bit."""
    assert type(ours) is type(theirs), path
    if isinstance(ours, dict):
        assert [(type(key), key) for key in ours] == [(type(key), key) for key in theirs], path
        for key in ours:
            assert_same(ours[key], theirs[key], f"{path}.{key}")
    elif isinstance(ours, list | tuple):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{path}.{index}")
    elif isinstance(ours, np.ndarray | np.generic):
        assert (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes()), path
    elif hasattr(ours, "to_dense"):
        assert (ours.dtype, ours.layout) == (theirs.dtype, theirs.layout), path
        assert ours.to_dense().equal(theirs.to_dense()), path
    else:
        assert repr(ours) == repr(theirs) or ours == theirs, path
