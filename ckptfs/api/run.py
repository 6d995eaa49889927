"""The steps of one model."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from numpy.typing import NDArray

from ckptfs.adapters.layout import MODEL
from ckptfs.adapters.translation.map_file import parse
from ckptfs.api import capture, loads, serving, teams
from ckptfs.api import object_kinds as live
from ckptfs.api.connection import Address, Connection, split_path
from ckptfs.api.state.encoding import ORIGIN
from ckptfs.api.state.frameworks import ranks
from ckptfs.api.state.load_plan import LoadPlan
from ckptfs.api.state.tensor_fetch import TensorFetch
from ckptfs.api.steps import file_layout, mxnet_epochs
from ckptfs.api.steps.saved_step import SavedStep, SavedTable
from ckptfs.api.tables import table
from ckptfs.api.tables.row_log import ROWS
from ckptfs.catalog.models import Models
from ckptfs.catalog.scanning import LATEST
from ckptfs.catalog.step import Step
from ckptfs.catalog.suggestions import nearest
from ckptfs.errors import FormatError, NotFound, UsageError
from ckptfs.operations.rollback import forking, removing, rewinding
from ckptfs.operations.rollback.new_model import check_name
from ckptfs.store.backends.interface import DEFAULT_DEADLINE
from ckptfs.store.data.cache import DEFAULT_CACHE_SIZE
from ckptfs.store.store import Store

_LISTED_STEPS = 20

Which = int | str | None  # a step's number or name; None for the latest


def open(
    store: str | os.PathLike[str],
    model: str,
    *,
    endpoint_url: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int = DEFAULT_CACHE_SIZE,
    deadline: float = DEFAULT_DEADLINE,
    distributed: bool = True,
    share_loads: bool = False,
) -> "Run":
    """The steps of `model` in `s3://bucket/prefix`, a directory, or the store that is mounted at a mountpoint.

    Under torch.distributed all ranks save together, unless `distributed` is false. With `share_loads` they all load
    together too, and what all of them need is fetched once.
    """
    cache = None if cache_dir is None else os.fspath(cache_dir)
    address = Address(os.fspath(store), endpoint_url, cache, cache_size, deadline)
    return Run(Connection(address), model, distributed, share_loads)


class Run:
    """Made by `ckptfs.open`. It can be used from threads, and passed to other processes."""

    def __init__(self, connection: Connection, model: str, distributed: bool = True, share_loads: bool = False) -> None:
        self._path = split_path(model)
        check_name(self._path)
        self.model = "/".join(self._path)
        self.connection = connection
        self._distributed = distributed
        self._share_loads = share_loads

    def __repr__(self) -> str:
        return f"<ckptfs.Run {self.model!r} in {self.connection.saver.store.backend.url}>"

    def save(self, step: int, *, metadata: Mapping[str, Any] | None = None, **objects: Any) -> None:
        """Stores the objects as a step, in one commit that replaces all that had its number."""
        with self.join() as team:
            with teams.together(team):
                captured = capture.capture(self.target(step), objects, metadata, team)
            captured.store()

    def load(self, step: Which = None, *, mapping: str = "", **objects: Any) -> int | str:
        """Restores the objects in place, and gives the step. `mapping` is the text of a `convert --map` file."""
        with self.join() if self._share_loads else nullcontext() as team, teams.together(team, "load"):
            return self.load_with(team, step, objects, mapping)

    def load_with(
        self, team: "teams.Team | None", step: Which, objects: Mapping[str, Any], mapping: str = ""
    ) -> int | str:
        """Loads as `load` does. The ranks of a team call it inside `teams.together`, and share what they fetch."""
        capture.check_names(objects)
        saved = self._saved(step)
        for name in (file_layout.objects_file(), *map(file_layout.tensors_file, objects)):
            if file := saved.step.files.get(name):
                self.connection.saver.store.expect_read(file.content)
        loading = LoadPlan(self._fetch(), objects, parse(mapping))
        planned = []
        for name, value in objects.items():
            is_table = isinstance(value, table.Table)
            if not is_restorable(value):
                raise UsageError(
                    f"cannot load into {name!r}, a {type(value).__name__}: use read({name!r}) to get its value"
                )
            state = saved.state(name, live.is_model(value))
            if isinstance(state, SavedTable) and not is_table:
                raise UsageError(f"{name!r} was saved as a Table: load it into one")
            if saved.is_flattened:
                state = live.unflattened(value, state)
            planned.append((table.restore if is_table else live.restore)(value, state, name, loading))
        if team:
            from ckptfs.api.torch.shared_load import load_common

            load_common(loading.fetch, self.connection.saver.store, team.main, loading.targets)
        loading.run()
        for finish in planned:
            finish()
        for name, file in saved.step.files.items():
            self.connection.saver.lineage.note((*saved.step.collected.base, *name.split("/")), file.content)
        loads.announce(self.connection.saver.store.backend.url, saved.step, objects.values())
        return saved.step.name if saved.step.number is None else saved.step.number

    def read(self, name: str, step: Which = None) -> Any:
        """What was saved under a name, as new values: a model's or an optimizer's state dict, a dict, a Table."""
        state, loading = self._saved(step).state(name), LoadPlan(self._fetch())
        if isinstance(state, SavedTable):
            finish = table.restore(table.Table(), state, name, loading)
        else:
            if isinstance(state, dict):
                state.pop(ORIGIN, None)
            finish = loading.rebuild(state, name)
        loading.run()
        return finish()

    def tensor(self, name: str, step: Which = None, *, rows: slice | None = None, group: str = MODEL) -> NDArray[Any]:
        """One tensor of `layers/`, or of another group, or a slice of its first axis."""
        saved = self._saved(step)
        found, groups = saved.step, saved.step.grouping.groups
        # The only group that can be the model goes by that name, whatever it was saved as.
        if group not in groups and MODEL in groups and groups[MODEL].checkpoint.path == file_layout.tensors_file(group):
            group = MODEL
        if group not in groups or name not in groups[group].tensors:
            raise NotFound(f"{saved.label} has no tensor {name!r}{nearest(name, found.arrays(group))}")
        stored = saved.tensor(group, name)
        if rows is None:
            return self._fetch().now(stored)
        if not isinstance(rows, slice) or not stored.shape:
            raise UsageError(
                f"rows must be a slice, such as slice(10, 20), of a tensor with rows; {name!r} is {stored.shape}"
            )
        return self._fetch().sliced(stored, range(stored.shape[0])[rows])

    def rows(self, name: str, keys: Any, step: Which = None, *, slot: str = ROWS) -> NDArray[Any]:
        """The rows of a saved Table for some keys, or those of one of its slots."""
        return table.look_up(self._saved(step).state(name), name, slot, keys, self._fetch())

    def steps(self, **metadata: Any) -> list[int]:
        """The complete numbered steps in order, or those whose metadata has these values."""
        wanted = file_layout.json_metadata(metadata).items()
        return [
            step.number
            for step in self._steps()
            if step.number is not None and step.complete and (not wanted or _has(SavedStep(step).metadata, wanted))
        ]

    def latest(self) -> int | None:
        """The number of the step to resume from, or None if the job may start from nothing.

        Raises CannotResume if the run has diverged, or has steps and none that can be used.
        """
        try:
            return self.connection.models.resume(
                self.connection.runs(self._path), self.model, numbered_only=True
            ).number
        except NotFound:
            return None

    def metadata(self, step: Which = None) -> dict[str, Any]:
        """What `save` was given, or what the files of a step that was saved in another way record."""
        return self._saved(step).metadata

    def rewind(self, step: int | str) -> str | None:
        """Makes a step the latest. Gives the model that the later ones have moved to, or None if there were none."""
        return rewinding.rewind(*self._to_change(), _name_or_number(step)).set_aside

    def fork(self, step: int | str, model: str) -> "Run":
        """Starts a new model at a step of this one, and gives its Run. No data moves."""
        forked = Run(self.connection, model, self._distributed, self._share_loads)
        forking.fork(*self._to_change(), _name_or_number(step), forked._path)
        return forked

    def remove(self, step: int | str) -> None:
        """Removes a step that is not pinned. `ckptfs restore` brings it back."""
        removing.remove_step(*self._to_change(), _name_or_number(step))

    def export(self, step: int, model: Any, **options: Any) -> None:
        """Stores a SavedModel or a torch.export program in `MODEL/serving/STEP`. `options` go to the exporter."""
        self.target(step, for_serving=True).save(serving.export(model, options, self.connection.saver.store))

    def save_mxnet(
        self,
        epoch: int,
        symbol: Any,
        arg_params: Mapping[str, Any],
        aux_params: Mapping[str, Any],
        *,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Stores what `mxnet.model.load_checkpoint(".../step-EPOCH/model", EPOCH)` loads. `symbol` may be its JSON."""
        target = self.target(epoch)
        target.save(mxnet_epochs.files(target.step, symbol, arg_params, aux_params, metadata))

    def load_mxnet(self, epoch: Which = None) -> mxnet_epochs.Epoch:
        """The symbol's JSON, if there is one, and the arg and aux parameters."""
        return mxnet_epochs.read(self._saved(epoch), self._fetch())

    @property
    def ranks(self) -> tuple[int, int]:
        """This process's rank among those that save together, and their number."""
        return ranks() if self._distributed else (0, 1)

    def join(self) -> "AbstractContextManager[teams.Team | None]":
        """All ranks that save together call it, and enter the block."""
        return teams.join(self.ranks[1], self.connection.deadline)

    def target(self, step: int, for_serving: bool = False) -> capture.Target:
        self.connection.require_writable()
        number = capture.step_number(step)
        if for_serving:
            return capture.Target(self.connection, (*self._path, serving.DIRECTORY), number, "")
        return capture.Target(self.connection, self._path, number)

    def _to_change(self) -> tuple[Store, Models, str]:
        self.connection.require_writable()
        return self.connection.saver.store, self.connection.models, self.model

    def _fetch(self) -> TensorFetch:
        return TensorFetch(self.connection.saver.store)

    def _steps(self) -> list[Step]:
        try:
            return self.connection.models.steps(self.connection.runs(self._path), self.model)
        except NotFound:
            return []

    def _saved(self, step: Which) -> SavedStep:
        which = LATEST if step is None else _name_or_number(step)
        try:
            models, runs = self.connection.models, self.connection.runs(self._path)
            found = models.resume(runs, self.model) if step is None else models.step(runs, self.model, which)
        except NotFound:
            there = [each.name for each in self._steps()]
            if which == LATEST or not there:
                raise
            half = _LISTED_STEPS // 2
            listed = there if len(there) <= _LISTED_STEPS else [*there[:half], "...", *there[-half:]]
            raise NotFound(
                f"{self.model!r} has no step {which!r}. The steps there are: {repr(', '.join(listed))[1:-1]}"
            ) from None
        if not found.complete:
            raise FormatError(f"{self.model}/{found.name} is incomplete: {repr('; '.join(found.incomplete[:3]))[1:-1]}")
        return SavedStep(found, *self.ranks)


def is_restorable(value: Any) -> bool:
    return isinstance(value, table.Table) or live.is_mutable(value)


def _name_or_number(step: int | str) -> int | str:
    return step if isinstance(step, str) else capture.step_number(step)


def _has(metadata: Mapping[str, Any], wanted: Any) -> bool:
    return all(key in metadata and metadata[key] == value for key, value in wanted)
