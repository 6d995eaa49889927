"""A tree of runs/ in memory, and models/ over it."""

import io
import json
import os
import posixpath

import msgspec
import numpy as np
from blake3 import blake3
from msgspec.structs import replace

from ckptfs.adapters import registry
from ckptfs.adapters.arrays import from_numpy
from ckptfs.adapters.layout import Layout
from ckptfs.adapters.sources import BytesSource, blocks
from ckptfs.adapters.versions import PARSER_VERSION
from ckptfs.catalog.models import Models
from ckptfs.catalog.nodes import Blob, Folder, Link
from ckptfs.store.log.entries import Content, Directory, File, NotFinite, Symlink, find


def saved(suffix=".pt", **arrays):
    """A flat checkpoint, from the adapters' own writers."""
    arrays = [from_numpy(name, np.asarray(value)) for name, value in (arrays or {"w": 1.0, "b": 2.0}).items()]
    return b"".join(blocks(registry.renderers()[suffix](arrays)))


def torch_saved(value):
    import torch

    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


class Runs:
    """Also the Contents of its files. It counts what is read, and raises `failures[content id]` in its place."""

    def __init__(self, files=()):
        self.tree, self.clock, self.stored = Directory(), 0, {}
        self.layouts_read, self.bytes_read, self.failures = 0, 0, {}
        self.damaged, self.patterns = set(), {}
        self.models = Models(self)
        for path, data in dict(files).items():
            self.put(path, data)

    def is_damaged(self, content):
        return content.id in self.damaged

    def lost_commits(self):
        return None

    def step_patterns(self):
        return dict(self.patterns)

    def command(self, name, *arguments):
        return " ".join(["ckptfs", name, "STORE", *arguments])

    def layout(self, content):
        if content.id in self.failures:
            raise self.failures[content.id]
        self.layouts_read += 1
        return msgspec.msgpack.decode(self.stored[content.id][1], type=Layout)

    def open(self, content):
        if content.id in self.failures:
            raise self.failures[content.id]
        runs = self

        class Counted(BytesSource):
            def read(self, offset, length):
                data = super().read(offset, length)
                runs.bytes_read += len(data)
                return data

        return Counted(self.stored[content.id][0])

    def file(self, data):
        layout, key = registry.inspect(BytesSource(data)), blake3(data).digest()
        self.stored[key] = data, msgspec.msgpack.encode(layout)
        self.clock += 1
        return File(Content(key, len(data), layout.format, layout.truncated, parser=PARSER_VERSION), 0o644, self.clock)

    def put(self, path, data):
        """Bytes make a file, text makes a symbolic link, and None removes."""
        entry = self.file(data) if isinstance(data, bytes) else data
        entry = Symlink(os.fsencode(data), 0) if isinstance(data, str) else entry

        def insert(directory, name, *rest):
            directory = directory if isinstance(directory, Directory) else Directory()
            child = insert(directory.children.get(name), *rest) if rest else entry
            return directory.edited({name: child}, directory.mode, 0)

        self.tree = insert(self.tree, *path.split("/"))
        return entry

    def spoil(self, path, kind="nan"):
        """As if all of a file's weights had been found not finite when it was saved."""
        file = find(self.tree, tuple(path.split("/")))
        found = (NotFinite(0, file.content.size, (kind,)),)
        content = replace(file.content, id=file.content.id + kind.encode(), not_finite=found)
        self.stored[content.id] = self.stored[file.content.id]
        self.put(path, replace(file, content=content))

    def add(self, directory, at):
        for path in sorted(directory.rglob("*")):
            if path.is_symlink() or path.is_file():
                data = os.readlink(path) if path.is_symlink() else path.read_bytes()
                self.put(f"{at}/{path.relative_to(directory)}", data)

    def copy(self, source, destination):
        """As `cp -r` from models/ to runs/."""
        node = self.node(source)
        if isinstance(node, Folder):
            for name in node.names():
                self.copy(f"{source}/{name}", f"{destination}/{name}")
        else:
            self.put(destination, node.target if isinstance(node, Link) else self.read(source))

    def node(self, path=""):
        node = self.models.root(self.tree)
        for name in filter(None, path.split("/")):
            node = node.child(name) if isinstance(node, Folder) else None
        return node

    def ls(self, path=""):
        folder = self.node(path)
        names = sorted(folder.names())
        assert len(set(names)) == len(names)
        assert all(folder.child(name) for name in names)
        return names

    def groups(self, step):
        return [
            name for name in self.ls(step) if name != "source" and not isinstance(self.node(f"{step}/{name}"), Blob)
        ]

    def read(self, path):
        blob = self.node(path)
        data = b"".join(blocks(blob.open()))
        assert len(data) == blob.size
        return data

    def array(self, path):
        return np.load(io.BytesIO(self.read(path)))

    def index(self, step):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.read(f"{step}/index.json").decode(), parse_constant=refuse)

    def sources(self, step):
        """Where the links of source/ lead, from the mount's root."""
        place = f"models/{step}/source"
        links = [self.node(f"{step}/source/{name}") for name in self.ls(f"{step}/source")]
        return [posixpath.normpath(posixpath.join(place, link.target)) for link in links]

    def steps(self):
        names = self.models.names(self.tree)
        return sorted(f"{model}/{step.name}" for model in names for step in self.models.steps(self.tree, model))

    def latest(self, model):
        return "/".join(self.models.latest(self.tree, model))
