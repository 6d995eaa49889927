"""Where a store's space goes. It reads lists of chunks, and no chunk."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ckptfs.store.entries import Content, File, Path, find, is_plain, walk
from ckptfs.store.hidden import hidden_objects
from ckptfs.store.state import contents_of
from ckptfs.store.store import Store
from ckptfs.tree.view import View

_SHARED = -1
_BATCH = 64

_Copy = tuple[bytes, str]  # a digest, and the pack that it is in


@dataclass(frozen=True)
class Use:
    size: int  # of its files, as they read
    stored: int  # of the chunks that it needs, with the bases of its deltas
    frees: int  # of those that no other file needs


@dataclass(frozen=True)
class Usage:
    steps: dict[str, dict[str, Use]]  # by model and step
    models: dict[str, Use]
    other: Use  # the files of no step
    size: int
    stored: int  # all packs and plain objects
    current: int  # what the files in runs/ need of that
    history: int  # what only replaced and deleted files need
    plain: int  # the part of `current` that is plain objects
    hidden: int  # the plain objects that were deleted, replaced or imported


class _Needs:
    """Who needs each stored chunk: one owner, or several."""

    def __init__(self, lengths: dict[_Copy, int]) -> None:
        self._lengths = lengths
        self._totals: list[tuple[int, int]] = []
        self.owners: dict[_Copy, int] = {}

    def add(self, size: int, copies: set[_Copy]) -> None:
        for copy in copies:
            self.owners[copy] = _SHARED if copy in self.owners else len(self._totals)
        self._totals.append((size, sum(self._lengths[copy] for copy in copies)))

    def uses(self) -> Iterator[Use]:
        """In the order of adding."""
        frees = Counter[int]()
        for copy, owner in self.owners.items():
            frees[owner] += self._lengths[copy]
        return (Use(size, stored, frees[owner]) for owner, (size, stored) in enumerate(self._totals))


def usage(view: View) -> Usage:
    store, lengths = view.store, dict[_Copy, int]()
    unclaimed = {path: entry for path, entry in walk(view.runs) if isinstance(entry, File)}
    by_step, by_model = _Needs(lengths), _Needs(lengths)
    total = sum(file.content.size for file in unclaimed.values())
    plain = sum(file.content.size for file in unclaimed.values() if is_plain(file))
    hidden = sum(mark.file.content.size for mark in hidden_objects(store, store.log.state))

    def claim(paths: Iterable[Path]) -> list[File]:
        tops = ((path, find(view.runs, path)) for path in paths)
        below = (each for path, entry in tops if entry for each, _ in walk(entry, path))
        return [unclaimed.pop(path) for path in below if path in unclaimed]

    steps = {model: view.models.steps(view.runs, model) for model in view.models.names(view.runs)}
    # The last of each is the files of no step.
    owners = [*([claim(step.paths) for step in each] for each in steps.values()), [list(unclaimed.values())]]
    needed = _copies(store, [files for model in owners for files in model], lengths)
    for model in owners:
        sizes, together = [sum(file.content.size for file in files) for files in model], set[_Copy]()
        for size, copies in zip(sizes, needed, strict=False):
            by_step.add(size, copies)
            together |= copies
        by_model.add(sum(sizes), together)
    (retired,) = _copies(store, [[each.file for each in store.log.state.history]], lengths)
    of_steps, of_models = by_step.uses(), by_model.uses()
    return Usage(
        steps={model: {step.name: next(of_steps) for step in each} for model, each in steps.items()},
        models={model: next(of_models) for model in steps},
        other=next(of_models),
        size=total,
        stored=sum(store.log.index.pack_sizes().values()) + plain + hidden,
        current=sum(lengths[copy] for copy in by_step.owners),
        history=sum(lengths[copy] for copy in retired - by_step.owners.keys()),
        plain=plain,
        hidden=hidden,
    )


def _copies(store: Store, owners: Sequence[Sequence[File]], lengths: dict[_Copy, int]) -> Iterator[set[_Copy]]:
    """For each owner, the copies that the collector would keep for its files. Their sizes go into `lengths`."""
    index, known = store.log.index, dict[bytes, tuple[_Copy, ...]]()

    def kept(digest: bytes, whole: bool = False) -> tuple[_Copy, ...]:
        if (copy := index.sound(digest, whole)) is None:
            return ()
        lengths[digest, copy.pack] = copy.length
        return ((digest, copy.pack), *(kept(copy.base, whole=True) if copy.base else ()))

    def listed(every: Iterator[Content]) -> Iterator[list[bytes]]:
        """A long list of chunks is an object of its own, so several are fetched at once."""
        with ThreadPoolExecutor(8) as pool:
            while batch := list(itertools.islice(every, _BATCH)):
                each = pool.map if any(content.indirect for content in batch) else map
                yield from each(lambda content: list(store.digests(content)), batch)

    contents = [[content for file in files for content in contents_of(file)] for files in owners]
    lists = listed(itertools.chain.from_iterable(contents))
    for own in contents:
        digests = set(itertools.chain.from_iterable(itertools.islice(lists, len(own))))
        known.update((digest, kept(digest)) for digest in digests if digest not in known)
        plain = {(content.id, ""): content.size for content in own if content.key}
        lengths.update(plain)
        yield {copy for digest in digests for copy in known[digest]}.union(plain)
