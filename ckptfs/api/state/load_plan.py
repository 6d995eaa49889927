"""What the loaders of all kinds of object share. A load is planned first, and a plan changes nothing."""

import json
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from blake3 import blake3

from ckptfs.adapters.layout import Array
from ckptfs.adapters.sources import blocks
from ckptfs.adapters.translation.map_file import Rule
from ckptfs.adapters.translation.translate import Unsettled, Weights, translate
from ckptfs.api.state import tensors
from ckptfs.api.state.encoding import ORIGIN, Sparse, Strings, Unreadable
from ckptfs.api.state.tensor_fetch import StoredTensor, TensorFetch
from ckptfs.errors import FormatError, NotFound, UsageError

Finish = Callable[[], Any]  # called when the tensors have been read; gives the restored value


@dataclass(frozen=True)
class LoadPlan:
    fetch: TensorFetch
    objects: Mapping[str, Any] = field(default_factory=dict)  # all that are being loaded: an optimizer needs its model
    rules: Sequence[Rule] = ()
    _made: dict[StoredTensor, Finish] = field(default_factory=dict)
    # Each tensor is held, so that no other can take its address.
    _filled: dict[Hashable, tuple[str, StoredTensor, Any]] = field(default_factory=dict)

    def fill(self, tensor: Any, saved: Any, path: str) -> None:
        """Plans to load a writable tensor. All of its names must have one value, or the last would win."""
        stored = tensors.check_fit(tensor, saved, path)
        claim = path, stored, tensor
        first = self._filled.setdefault(tensors.identity(tensor), claim)
        if first is claim:
            tensors.fill(tensor, stored, self.fetch)
        elif not _is_same(first[1], stored):
            raise UsageError(f"{first[0]!r} and {path!r} are one tensor here, and differ in the checkpoint: copy one")

    @property
    def targets(self) -> list[Any]:
        """The tensors that are loaded in place."""
        return [tensor for _, _, tensor in self._filled.values()]

    def run(self) -> None:
        """Reads the tensors. Those that overlap in memory are read again, which changes none if they agree."""
        self.fetch.run()
        claims = {path: (stored, tensor) for path, stored, tensor in self._filled.values()}
        overlapping, reach, furthest = dict[str, str](), 0, ""
        for (start, end), path in sorted((tensors.span(tensor), path) for path, (_, tensor) in claims.items()):
            if start < reach:
                overlapping |= {path: furthest, furthest: path}
            reach, furthest = max((reach, furthest), (end, path))
        for path, other in overlapping.items():
            stored, tensor = claims[path]
            before = _digest(tensors.borrow(path, tensor))
            tensors.fill(tensor, stored, self.fetch)
            self.fetch.run()
            if _digest(tensors.borrow(path, tensor)) != before:
                raise UsageError(f"{path!r} and {other!r} share memory here, and differ in the checkpoint: copy one")

    def rebuild(self, saved: Any, path: str, like: Any = None) -> Finish:
        """A new value. `like`, which it replaces, gives named tuples their class and tensors their place."""
        if isinstance(saved, StoredTensor):
            if saved not in self._made:
                self._made[saved] = tensors.make(saved, self.fetch, like)
            return self._made[saved]
        if isinstance(saved, Unreadable):
            raise FormatError(f"cannot load {path!r}: it is {saved.what}, and ckptfs runs no pickle")
        if isinstance(saved, Sparse):
            parts = self.rebuild(vars(saved), path)
            return lambda: _sparse_tensor(**parts())
        if isinstance(saved, Strings):
            return lambda: _string_tensor(saved.values)
        if isinstance(saved, dict):
            known = like if isinstance(like, Mapping) else {}
            entries = {key: self.rebuild(each, f"{path}.{key}", known.get(key)) for key, each in saved.items()}
            return lambda: type(saved)({key: finish() for key, finish in entries.items()})
        if isinstance(saved, list | tuple | deque | set | frozenset):
            present = dict(enumerate(like)) if isinstance(like, list | tuple) else {}
            items = [self.rebuild(each, f"{path}.{at}", present.get(at)) for at, each in enumerate(saved)]
            return lambda: collect([finish() for finish in items], saved, like)
        return lambda: saved

    def translated(self, saved: Mapping[str, Any], template: Sequence[Array], detail: Any) -> dict[str, StoredTensor]:
        """Another framework's weights, under the names of `template`."""
        arrays = [replace(each.array, name=name) for name, each in saved.items() if isinstance(each, StoredTensor)]
        try:
            done = translate(Weights(arrays, origin(saved).get("detail")), Weights(template, detail), self.rules)
        except Unsettled as error:
            hint = f"{error}: answer the questions in this error's `proposal`, and pass it as mapping="
            raise Unsettled(hint, error.proposal.replace("this file with --map", "this text as mapping=")) from None
        return {array.name: StoredTensor(array) for array in done.arrays}


def origin(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """Where a model's state is from: its "framework", and for Keras the "detail" that its adapter would give."""
    found: Mapping[str, Any] = saved.get(ORIGIN, {})
    return {**found, "detail": json.loads(found["described"])} if "described" in found else found


def collect(items: list[Any], saved: Any, like: Any) -> Any:
    """`items` in the kind of collection that was saved."""
    if hasattr(saved, "_fields"):
        return (like if getattr(like, "_fields", None) == saved._fields else saved)._make(items)
    return deque(items, saved.maxlen) if isinstance(saved, deque) else type(saved)(items)


def require_mapping(saved: Any, path: str, what: str, *keys: str) -> Mapping[Any, Any]:
    if not isinstance(saved, Mapping) or not all(key in saved for key in keys):
        raise UsageError(f"{path!r} is {what} here, and something else in the checkpoint")
    return saved


def missing(paths: Sequence[str]) -> NotFound:
    more = f" and {len(paths) - 5:,} more" if paths[5:] else ""
    return NotFound(f"the checkpoint lacks {', '.join(map(repr, paths[:5]))}{more}")


def _is_same(one: StoredTensor, other: StoredTensor) -> bool:
    is_one_place = one is other or (bool(one.extents) and one.extents == other.extents)
    return one.dtype == other.dtype and (is_one_place or _digest(one.array) == _digest(other.array))


def _digest(array: Array) -> bytes:
    digest = blake3()
    for block in blocks(array.open()):
        digest.update(block)
    return digest.digest()


def _sparse_tensor(indices: Any, values: Any, size: Any, coalesced: bool) -> Any:
    import torch

    return torch.sparse_coo_tensor(indices, values, size, is_coalesced=coalesced, check_invariants=True)


def _string_tensor(values: Any) -> Any:
    import tensorflow

    return tensorflow.constant(values, tensorflow.string)
