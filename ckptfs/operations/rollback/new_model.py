"""What a rewind and a fork have in common: a new model that is made of another's steps, which must load as before."""

import os
from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from ckptfs.catalog import file_names, pointers
from ckptfs.catalog.lookup import shown
from ckptfs.catalog.members import follow
from ckptfs.catalog.scanning import CONFIGURATIONS, TOP_MODEL, TRAINER_STATE
from ckptfs.catalog.step import Step
from ckptfs.catalog.timeline import Timeline
from ckptfs.errors import UsageError
from ckptfs.operations.rollback import links
from ckptfs.store.log.entries import NAME_MAX, Directory, Entry, File, Path, Symlink, find, is_external, walk
from ckptfs.store.log.settings import STEPS
from ckptfs.writing.transaction import Transaction

_SETTINGS_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".gin", ".py")


def check_name(path: Path) -> None:
    if not path:
        raise UsageError("a model needs a name, such as 'gpt2'")
    for depth, name in enumerate(path):
        number = file_names.numbered(name, directory=True) if depth else None
        if file_names.is_temporary(name) or (number and number.unit):
            raise UsageError(
                f"a model cannot be called {'/'.join(path)!r}: {name!r} reads as a step or a temporary name"
            )
        if "\0" in name or len(os.fsencode(name)) > NAME_MAX:
            raise UsageError(f"{name[:80]!r} cannot be the name of a directory")


class NewModel:
    """Fills `directory` from the model of `timeline`, under the same names."""

    def __init__(self, transaction: Transaction, timeline: Timeline, directory: Path, keeps_pins: bool) -> None:
        self._transaction, self._timeline, self._runs = transaction, timeline, timeline.runs
        self._source = next(iter(timeline.scan.steps.values())).directory
        self.directory, self._keeps_pins = directory, keeps_pins

    def place_of(self, path: Path) -> Path:
        return (*self.directory, *path[len(self._source) :])

    def fill(self, steps: Collection[Step], moved: Collection[Path] = (), copied: Collection[Path] = ()) -> None:
        """Move and copy the files of `steps`, with a copy of what they share and of the model's step pattern."""
        if any(step.home for step in steps):
            raise UsageError(f"{self._timeline.model!r} is of a matorage bucket, whose saves have to stay in place")
        taken = {*moved, *copied}
        companions = set(self._companions(steps)) - taken
        self._refuse_external(entry for path in taken | companions for _, entry in self._below(path))
        for path in sorted(moved):
            self._transaction.move(path, self.place_of(path))
        for path in sorted({*copied, *companions}):
            for below, entry in self._below(path):
                self._put(self.place_of(below), entry)
        taken |= companions
        for path, link in links.all_links(self._runs):
            if links.top_of(path, taken):
                self._mend(path, link, taken)
        if pattern := self._transaction.settings.get(STEPS + ("/".join(self._source) or TOP_MODEL)):
            self._transaction.configure(STEPS + "/".join(self.directory), pattern)

    def _below(self, path: Path) -> Iterator[tuple[Path, Entry]]:
        entry = find(self._runs, path)
        return walk(entry, path) if entry else iter(())

    def _put(self, path: Path, entry: Entry) -> None:
        if isinstance(entry, Directory):
            self._transaction.make_directory(path)
        elif isinstance(entry, File):
            self._transaction.put(path, replace(entry, pinned=entry.pinned and self._keeps_pins))
        else:
            self._transaction.put(path, entry)

    def _mend(self, path: Path, link: Symlink, taken: Collection[Path]) -> None:
        """Keep a link that was taken along working. One to a file that stays becomes that file, which may be pruned."""
        target, place = links.destination(self._runs, path, link), self.place_of(path)
        if not target:
            return
        if links.top_of(target, taken):
            mended: Entry = links.leading_to(self.place_of(target), place, link)
        elif isinstance(file := follow(self._runs, path), File) and not is_external(file):
            mended = file
        else:
            mended = links.leading_to(target, place, link)
        if mended != link:
            self._put(place, mended)

    def _companions(self, steps: Iterable[Step]) -> Iterator[Path]:
        """The files beside the steps that a loader may need, such as a configuration or a vocabulary."""
        scan = self._timeline.scan
        yield from ((*self._source, name) for step in steps for name, _ in step.listing.shared)
        others = {name for listing in scan.steps.values() for name, _ in listing.entries}
        others |= {*pointers.BY_NAME, *scan.temporary, TRAINER_STATE}
        is_pretrained = not CONFIGURATIONS.isdisjoint(scan.directory.children)
        for name, entry in scan.directory.children.items():
            if name in others or (name in scan.below and scan.below[name].holds_worded_step):
                continue
            is_setting = isinstance(entry, File) and name.endswith(_SETTINGS_SUFFIXES) and not is_external(entry)
            if (is_setting and not file_names.is_by_product(name)) or (
                is_pretrained and file_names.goes_with_pretrained(name, isinstance(entry, Directory))
            ):
                yield (*self._source, name)

    def _refuse_external(self, entries: Iterable[Entry]) -> None:
        if any(map(is_external, entries)):
            line = self._timeline.reader.contents.command("import", shown(self._source))
            raise UsageError(
                f"{self._timeline.model!r} has objects that another tool wrote, which keep their names. First: {line}"
            )
