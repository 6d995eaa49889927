"""A save in two halves: capturing the objects, which training waits for, and storing them, which it need not."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ckptfs.adapters.layout import MAX_HEADER_BYTES, MODEL
from ckptfs.api import object_kinds as live
from ckptfs.api import teams
from ckptfs.api.connection import Connection
from ckptfs.api.state import tensors
from ckptfs.api.state.buffers import Buffer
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
from ckptfs.store.store import ALREADY_LISTED
from ckptfs.writing.saver import NewFile
from ckptfs.writing.transaction import Transaction

_OBJECT_NAME = re.compile(r"\w[\w-]{0,63}")
_RESERVED = (file_layout.RANKS, "step", "mapping")  # the last two are keywords of `Run.load`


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
    team: "teams.Team | None" = None

    def store(self, before: Callable[[], object] = lambda: None) -> None:
        """Calls `before`, uploads this rank's files, and returns when one commit has stored those of all ranks."""
        if not self.team:
            before()
            return self.target.save(self._all_files())
        target, channel = self.target, self.team.uploads
        with channel.together():
            before()
            files, scope = _below(target.path, self._all_files()), ALREADY_LISTED if channel.rank else target.model
            target.connection.saver.save(files, target.clear, scope, gather=channel.ask)

    def _all_files(self) -> dict[str, NewFile]:
        return {**self.files, **{name: self._table_file(name) for name in self.tables}}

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
    team: "teams.Team | None",
    buffer: Buffer | None = None,
) -> Capture:
    """With `buffer`, the objects may change as soon as this returns. Without, not until the capture is stored.

    The ranks of a team call it inside `teams.together`.
    """
    rank, world = (team.rank, team.world) if team else (0, 1)
    stage = buffer.copy if buffer else tensors.borrow_all
    check_names(objects)
    given = file_layout.json_metadata(metadata)
    encoders = {name: Encoder(name, lambda value: live.state_of(value, objects)) for name in objects}
    trees, tables = {}, {}
    for name, value in objects.items():
        if not isinstance(value, table.Table):
            trees[name] = encoders[name].encode(value)
            _prepare_tensors(encoders[name], world)
            continue
        if value.workers > 1 and (value.worker, value.workers) != (rank, world):
            raise UsageError(f"cannot save {name!r}: one worker's part of a table needs that rank of torch.distributed")
        trees[name] = {"table": value.workers}
        if rank < value.workers:
            tables[file_layout.tensors_file(name, rank)] = table.export(value, name, copy=bool(buffer))
    description = file_layout.json_file(
        {"version": file_layout.VERSION, "world": world, "rank": rank, "objects": trees}
    )
    if description.source.size > MAX_HEADER_BYTES:
        raise UsageError(f"cannot save more than {MAX_HEADER_BYTES >> 20} MiB of plain values: put them in arrays")
    about = file_layout.summary(target.step, given)
    files = {file_layout.objects_file(rank): description}
    if not rank:
        files[file_layout.METADATA] = file_layout.json_file(given)
    if team:
        from ckptfs.api.torch import distributed, replicas

        fingerprints = replicas.fingerprints(encoders)
        whole = {name: it for name, it in objects.items() if isinstance(it, table.Table) and it.workers == 1}
        copies = {name: table.fingerprint(it, name) for name, it in whole.items()}
        team.main.ask((f"{'/'.join(target.model)}/{target.step}", copies), _check_agreement)
        written = distributed.shards(replicas.state(encoders, fingerprints, team.main), stage, team.main)
        # Beside tables, it takes this name for models/ to tell which of them all is the model.
        place = f"{MODEL}/" * any(isinstance(value, table.Table) for value in objects.values())
        files |= {place + name: NewFile(source) for name, source in written.items()}
        if not rank:  # the format has no place for metadata
            files[file_layout.SUMMARY] = file_layout.safetensors_file([], about)
        return Capture(target, about, files, tables, team)
    distinct = {id(tensor): tensor for encoder in encoders.values() for tensor in encoder.tensors.values()}
    staged = dict(zip(distinct, stage(list(distinct.values())), strict=True))  # tied weights are copied once
    holders = [name for name, encoder in encoders.items() if encoder.tensors]
    # A directory with no checkpoint in it would be no step.
    for name in holders if holders or tables else list(encoders)[:1]:
        arrays = [replace(staged[id(tensor)], name=key) for key, tensor in encoders[name].tensors.items()]
        files[file_layout.tensors_file(name)] = file_layout.safetensors_file(arrays, about)
    return Capture(target, about, files, tables)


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


def _check_agreement(ranks: Sequence[tuple[str, Mapping[str, object]]]) -> None:
    """Checks each rank's step, and its fingerprints of the tables that are not split: only rank 0's are stored."""
    if len(steps := list(dict.fromkeys(step for step, _ in ranks))) > 1:
        raise UsageError(f"the ranks are saving different steps: {steps[:16]}")
    for rank, (_, copies) in enumerate(ranks):
        for name, fingerprint in copies.items():
            if fingerprint not in (None, ranks[0][1].get(name)):
                raise UsageError(
                    f"cannot save {name!r}: rank {rank} has other entries than rank 0; "
                    "give each rank's part as Table(..., worker=rank, workers=world_size)"
                )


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


def _below(directory: Path, files: Mapping[str, NewFile]) -> dict[Path, NewFile]:
    return {(*directory, *name.split("/")): file for name, file in files.items()}
