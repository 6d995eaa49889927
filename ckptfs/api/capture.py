"""A save in two halves: capturing the objects, which training waits for, and storing them, which it need not."""

import operator
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ckptfs.adapters.layout import MAX_HEADER_BYTES, MODEL, Array
from ckptfs.api import object_kinds as live
from ckptfs.api.connection import Connection
from ckptfs.api.state import tensors
from ckptfs.api.state.encoding import Encoder
from ckptfs.api.state.frameworks import is_a, is_sharded, shards
from ckptfs.api.state.tensor_fetch import StoredTensor, TensorFetch
from ckptfs.api.steps import file_layout
from ckptfs.api.steps.saved_step import SavedStep
from ckptfs.api.tables import row_log, table
from ckptfs.catalog import file_names
from ckptfs.errors import Damaged, NotFound, UsageError
from ckptfs.operations.pruning import has_pin
from ckptfs.store.log.entries import Directory, Path, find
from ckptfs.writing.saver import NewFile
from ckptfs.writing.transaction import Transaction, commit

_OBJECT_NAME = re.compile(r"\w[\w-]{0,63}")
_RESERVED = (file_layout.RANKS, "step", "mapping")  # the last two are keywords of `Run.load`
_ABANDONED_NS = 86400 * 10**9


@dataclass(frozen=True)
class Target:
    """Where a step goes."""

    connection: Connection
    model: Path
    step: int
    prefix: str = "step-"

    @property
    def path(self) -> Path:
        return (*self.model, file_layout.directory_name(self.step, self.prefix))

    def save(self, files: Mapping[str, NewFile]) -> None:
        """Replaces the step, in one commit."""
        self.connection.saver.save(_below(self.path, files), self.clear, scope=self.model)

    def clear(self, transaction: Transaction) -> None:
        """Removes all that has this step's number."""
        for depth in range(1, len(self.model) + 1):
            if not isinstance(find(transaction.root, self.model[:depth]), Directory | None):
                raise UsageError(f"runs/{'/'.join(self.model[:depth])} is not a directory")
        paths = [self.path]
        with suppress(NotFound):
            old = self.connection.models.step(transaction.root, "/".join(self.model), self.step)
            if has_pin(old):
                raise UsageError(f"{old.model}/{old.name} is pinned: unpin it to save that step again")
            paths += old.paths
        transaction.remove(*[path for path in dict.fromkeys(paths) if find(transaction.root, path)])


@dataclass(frozen=True)
class Capture:
    target: Target
    about: Mapping[str, Any]
    files: Mapping[str, NewFile]
    tables: Mapping[str, Mapping[str, row_log.Column]] = field(default_factory=dict)  # by file
    world: int = 1
    token: str = ""

    def store(self) -> bool:
        """Uploads this rank's files, and tells whether the step is in place. The last rank to finish puts it there."""
        files = {**self.files, **{name: self._table_file(name) for name in self.tables}}
        if self.world == 1:
            self.target.save(files)
            return True
        saver, path = self.target.connection.saver, self.target.path
        gathering = (*path[:-1], f"{path[-1]}.tmp-{self.token}")

        def place(transaction: Transaction) -> bool:
            if not all(find(transaction.root, (*gathering, file_layout.objects_file(at))) for at in range(self.world)):
                return False
            self.target.clear(transaction)
            transaction.move(gathering, path)
            transaction.remove(*_abandoned(transaction.root, gathering))
            return True

        saver.save(_below(gathering, files))
        return commit(saver.store, place, scope=self.target.model)

    def _table_file(self, name: str) -> NewFile:
        def build(earlier: Mapping[str, StoredTensor]) -> NewFile:
            fetch = TensorFetch(self.target.connection.saver.store)
            return row_log.file(name.partition(".")[0], self.tables[name], earlier, fetch, self.about)

        connection = self.target.connection
        with suppress(NotFound, Damaged):  # what is wrong with an old step must not stop a new one
            found = connection.models.steps(connection.runs(self.target.model), "/".join(self.target.model))
            for step in sorted(found, key=lambda step: -step.mtime_ns):
                if name in step.files:
                    return build(SavedStep(step).file(name))
        return build({})


def capture(
    target: Target,
    objects: Mapping[str, Any],
    metadata: Mapping[str, Any] | None,
    ranks: tuple[int, int],
    buffers: tensors.Buffers | None = None,
) -> Capture:
    """With `buffers`, the objects may change as soon as this returns. Without, not until the capture is stored."""
    rank, world = ranks
    stage = buffers.copy if buffers else tensors.borrow
    with together(world):
        check_names(objects)
        given = file_layout.json_metadata(metadata)
        encoders = {name: Encoder(name, lambda value: live.state_of(value, objects)) for name in objects}
        trees, tables = {}, {}
        for name, value in objects.items():
            if not isinstance(value, table.Table):
                trees[name] = encoders[name].encode(value)
                _prepare_tensors(encoders[name], world)
                continue
            if value.workers > 1 and (value.worker, value.workers) != ranks:
                raise UsageError(
                    f"cannot save {name!r}: one worker's part of a table needs that rank of torch.distributed"
                )
            trees[name] = {"table": value.workers}
            if rank < value.workers:
                tables[file_layout.tensors_file(name, rank)] = table.export(value, name, copy=bool(buffers))
        description = file_layout.json_file(
            {"version": file_layout.VERSION, "world": world, "rank": rank, "objects": trees}
        )
        if description.source.size > MAX_HEADER_BYTES:
            raise UsageError(f"cannot save more than {MAX_HEADER_BYTES >> 20} MiB of plain values: put them in arrays")
        if world > 1:
            from ckptfs.api.torch import distributed, replicas

            fingerprints = replicas.fingerprints(encoders)
            whole = {name: it for name, it in objects.items() if isinstance(it, table.Table) and it.workers == 1}
            copies = {name: table.fingerprint(it, name) for name, it in whole.items()}
    about = file_layout.summary(target.step, given)
    files = {file_layout.objects_file(rank): description}
    if not rank:
        files[file_layout.METADATA] = file_layout.json_file(given)
    if world > 1:
        if any(isinstance(value, table.Table) for value in objects.values()):
            _check_copies(distributed.gather(copies))
        written = distributed.shards(replicas.state(encoders, fingerprints), stage, target.step)
        # Beside tables, it takes this name for models/ to tell which of them all is the model.
        place = f"{MODEL}/" * any(isinstance(value, table.Table) for value in objects.values())
        files |= {place + name: NewFile(source) for name, source in written.files.items()}
        if not rank:  # the format has no place for metadata
            files[file_layout.SUMMARY] = file_layout.safetensors_file([], about)
        return Capture(target, about, files, tables, world, written.token)
    holders = [name for name, encoder in encoders.items() if encoder.tensors]
    # A directory with no checkpoint in it would be no step.
    for name in holders if holders or tables else list(encoders)[:1]:
        files[file_layout.tensors_file(name)] = file_layout.safetensors_file(
            _staged(encoders[name].tensors, stage), about
        )
    return Capture(target, about, files, tables)


def together(world: int, what: str = "save") -> AbstractContextManager[None]:
    if world == 1:
        return nullcontext()
    from ckptfs.api.torch import distributed

    return distributed.together(what)


def step_number(step: Any) -> int:
    with suppress(TypeError):
        if not isinstance(step, bool) and 0 <= operator.index(step) < 1 << 63:
            return operator.index(step)
    raise UsageError(f"a step is a whole number from 0 up, not {step!r:.80}")


def check_names(objects: Mapping[str, Any]) -> None:
    if not objects:
        raise UsageError("name at least one object, such as model=model")
    for name in objects:
        is_reserved = name in _RESERVED or file_names.is_temporary(file_layout.tensors_file(name))
        if is_reserved or not _OBJECT_NAME.fullmatch(name) or not name.isascii():
            raise UsageError(
                f"an object cannot be called {name[:80]!r}: take a word that is not reserved, as for a file"
            )


def _check_copies(ranks: Sequence[Mapping[str, object]]) -> None:
    """Of a table that is not split among workers, only rank 0's is stored, so no other rank may hold anything else."""
    for rank, copies in enumerate(ranks):
        for name, fingerprint in copies.items():
            if fingerprint not in (None, ranks[0].get(name)):
                raise UsageError(
                    f"cannot save {name!r}: rank {rank} has other entries than rank 0; "
                    "give each rank's part as Table(..., worker=rank, workers=world_size)"
                )


def _staged(found: Mapping[str, Any], stage: tensors.Stage) -> list[Array]:
    """The tensors as Arrays. Tied weights are copied once."""
    distinct = {id(tensor): tensor for tensor in found.values()}
    arrays = {key: stage("", tensor) for key, tensor in distinct.items()}
    return [replace(arrays[id(tensor)], name=name) for name, tensor in found.items()]


def _prepare_tensors(encoder: Encoder, world: int) -> None:
    """Makes the tensors whole for a save by one process, and torch's for a save by several."""
    for name, tensor in encoder.tensors.items():
        if world == 1 and is_sharded(tensor):
            whole = [local for local, _ in shards(tensor) if local.shape == tensor.shape]
            if not whole:
                raise UsageError(f"cannot save {f'{encoder.name}.{name}'!r} from one rank: it is sharded")
            encoder.tensors[name] = whole[0]
        elif world > 1 and not is_a(tensor, "torch", "Tensor"):
            encoder.tensors[name] = tensors.as_torch(tensor)


def _abandoned(root: Directory, gathering: Path) -> list[Path]:
    """The parts that the ranks of killed jobs left."""
    parent, now = find(root, gathering[:-1]), time.time_ns()
    return [
        (*gathering[:-1], name)
        for name, entry in (parent.children.items() if isinstance(parent, Directory) else ())
        if re.fullmatch(r"step-\d+\.tmp-[0-9a-f]{16}", name) and now - entry.mtime_ns > _ABANDONED_NS
    ]


def _below(directory: Path, files: Mapping[str, NewFile]) -> dict[Path, NewFile]:
    return {(*directory, *name.split("/")): file for name, file in files.items()}
