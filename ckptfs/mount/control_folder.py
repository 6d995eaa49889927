"""The hidden directory through which commands ask the daemon for its status, a flush or the latest step."""

import dataclasses
import json
import os
from collections.abc import Callable

from ckptfs.adapters.sources import BytesSource
from ckptfs.catalog.nodes import Blob, Folder, Node
from ckptfs.errors import CkptfsError
from ckptfs.mount.vfs.filesystem import Filesystem


def control_folder(filesystem: Filesystem) -> Folder:
    def status(*_: str) -> object:
        return {**dataclasses.asdict(filesystem.status()), "pid": os.getpid()}

    def flush(*_: str) -> object:
        filesystem.flush()
        return status()

    def latest(*model: str) -> object:
        return filesystem.latest("/".join(model))

    questions = {question.__name__: _question(question) for question in (status, flush, latest)}
    return Folder(0, list, questions.get)


def _question(answer: Callable[..., object], *words: str) -> Folder:
    def reply() -> BytesSource:
        try:
            result = {"answer": answer(*words)}
        except CkptfsError as error:
            result = {"error": type(error).__name__, "message": str(error)}
        return BytesSource(json.dumps(result).encode())

    def child(name: str) -> Node:
        return Blob(0, 0, None, reply) if name == "answer" else _question(answer, *words, name.removeprefix("="))

    return Folder(0, list, child)
