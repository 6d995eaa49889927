"""Filling a store, and running commands on it in this process, which is quicker than starting another."""

import json
import sys
import time
from dataclasses import dataclass

import pytest

from ckptfs.adapters.sources import BytesSource
from ckptfs.cli import main
from ckptfs.store.log.edits import Put, Remove
from ckptfs.store.log.entries import File, Symlink, walk
from ckptfs.store.store import Store
from ckptfs.writing.saver import NewFile, Saver


def run(capsys, *arguments, code=0):
    """What it printed: the standard output, or the standard error if it is to fail."""
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["ckptfs", *map(str, arguments)])
        main()
    printed = capsys.readouterr()
    assert ended.value.code == code, printed.err
    return printed.err if code else printed.out


@dataclass
class User:
    store: Store
    capsys: pytest.CaptureFixture

    def __post_init__(self):
        self.saver = Saver(self.store)

    def save(self, files, **attributes):
        self.saver.save({tuple(k.split("/")): NewFile(BytesSource(v), **attributes) for k, v in files.items()})

    def edit(self, *edits):
        self.store.commit(lambda state: edits)

    def remove(self, *paths):
        self.edit(*(Remove(path.encode(), time.time_ns()) for path in paths))

    def link(self, path, target):
        self.edit(Put(path.encode(), time.time_ns(), Symlink(target.encode(), time.time_ns())))

    def files(self):
        found = {"/".join(path): e.content for path, e in walk(self.store.log.refresh().root) if isinstance(e, File)}
        return {path: self.store.open(content).read(0, content.size) for path, content in found.items()}

    def run(self, command, *arguments, code=0):
        backend = self.store.backend
        endpoint = ["--endpoint-url", backend.endpoint] if backend.endpoint else []
        return run(self.capsys, command, backend.url, *arguments, *endpoint, code=code)

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json"), parse_constant=pytest.fail)
