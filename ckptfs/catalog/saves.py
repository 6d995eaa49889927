"""Groups the files of a directory into saves, and saves into named steps."""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

from ckptfs.catalog import file_names
from ckptfs.catalog.escapes import free_name
from ckptfs.catalog.groups import is_training_state
from ckptfs.catalog.series import Place, matches, place_of
from ckptfs.store.log.entries import Directory, Entry, File, Path, Symlink, is_external

LATEST = "latest"
TRAINER_ARGUMENTS = "training_args.bin"
POINTERS = (LATEST, "latest_checkpointed_iteration.txt")  # DeepSpeed's and Megatron's record of the last whole save


@dataclass(slots=True)
class Save:
    stem: str
    name: str  # with its suffix
    place: Place | None
    names: list[str]  # its entries
    joined: tuple[Place, ...] = ()  # of the other saves that make one step with it

    @property
    def number(self) -> int | None:
        return self.place.number if self.place else None

    @property
    def is_counted(self) -> bool:
        """Whether its name leaves no doubt that it is one step of many."""
        return bool(self.place and not self.place.is_guess)


def is_checkpoint_file(name: str, entry: Entry, pattern: str) -> bool:
    if isinstance(entry, Directory) or name == TRAINER_ARGUMENTS:
        return False
    if matches(name, pattern):
        return True
    if is_external(entry) and file_names.suggests_a_checkpoint(name):
        return True
    return (isinstance(entry, File) and bool(entry.content.format)) or file_names.names_a_checkpoint(name)


def file_saves(entries: Mapping[str, Entry], present: Container[str], path: Path, pattern: str) -> list[Save]:
    """The checkpoint files among `entries` by the save that wrote them, each with the files that share its stem.

    `present` has all the names in the directory.
    """
    files = sorted(name for name, entry in entries.items() if is_checkpoint_file(name, entry, pattern))
    saves: dict[str, Save] = {}
    for name in files:
        index = file_names.keras_index(name)
        shared = file_names.save_name(index if index and index in present else name)
        if shared not in saves:
            place = place_of(shared, parent=path[-1] if path else "", pattern=pattern)
            saves[shared] = Save(file_names.stem(shared), shared, place, [])
        saves[shared].names.append(name)
    for save in list(saves.values()):
        if not save.is_counted and len(save.names) == 1 and file_names.is_shard_index(save.names[0]):
            # Only the index knows the names of these shards, so it gets every file that could be one.
            suffix = posixpath.splitext(save.name)[1]
            for other in list(saves.values()):
                if other is not save and not other.is_counted and other.name.endswith(suffix) and save.name in saves:
                    save.names += saves.pop(other.name).names
    if saves:
        stems = {save.stem: save for save in reversed(saves.values())}
        for name in entries.keys() - files:
            if not isinstance(entries[name], Directory) and name not in POINTERS:
                shared = file_names.save_name(name)
                if owner := saves.get(shared) or stems.get(file_names.stem(shared)):
                    owner.names.append(name)
    return list(saves.values())


def set_links_apart(saves: list[Save], entries: Mapping[str, Entry]) -> tuple[list[Save], dict[str, str]]:
    """The saves less the symbolic links that are only other names for one of them, and those links' targets."""
    links = {name: link_target(entry) for name, entry in sorted(entries.items()) if isinstance(entry, Symlink)}
    if not links:
        return saves, {}
    owners = {name: save for save in saves for name in save.names}
    aliases, dropped = {}, set()
    for name, target in links.items():
        if target in owners and target not in links:
            save, other = owners.get(name), owners[target]
            if not save:
                aliases[name] = target
            elif save.names == [name] and (not save.is_counted or save.number == other.number):
                aliases[save.stem] = target
                dropped.add(name)
    return [save for save in saves if save.names[0] not in dropped], aliases


def name_steps(saves: list[Save], models: Iterable[str]) -> dict[str, Save]:
    """A step is named by its number. One that has none, or yields it to another, goes by its stem or its full name."""
    by_number: dict[int | None, list[Save]] = defaultdict(list)
    for save in saves:
        by_number[save.number].append(save)
    others, names = by_number.pop(None, []), {}
    for number, same in by_number.items():
        names[str(number)], *rest = _join(same)
        others += rest
    others.sort(key=lambda save: save.name)
    taken = {LATEST, ".", "..", *names, *models}
    wanted = Counter(name for save in others for name in {save.stem, save.name})
    for save in others:
        name = free_name(save.stem if wanted[save.stem] == 1 and save.stem not in taken else save.name, taken)
        taken.add(name)
        names[name] = save
    return names


def _join(saves: list[Save]) -> list[Save]:
    """The steps that saves with one number make, the furthest first.

    `G_100.pth` and `D_100.pth` are one step. `epoch_0_step_100.pt`, `epoch_1_step_100.pt` and `epoch_100.pt` are three.
    """
    if len(saves) == 1:
        return saves
    steps: dict[object, Save] = {}
    ranked = []
    for save in saves:
        assert save.place
        is_part = is_training_state(save.name) or file_names.is_aide(save.name)
        key = save.is_counted, save.place.unit != "epoch", save.place.counters, str(save.place.others)
        ranked.append((not is_part, key, save.place, save))
    for stands_alone, key, place, save in sorted(ranked, key=lambda each: each[:2], reverse=True):
        furthest = next(iter(steps.values()), save)
        first = steps.get(key) or (save if stands_alone or place.others else furthest)
        if first is save:
            steps[key] = save
        else:
            first.names += save.names
            first.joined += (place,)
    return list(steps.values())


def link_target(link: Symlink) -> str:
    return posixpath.normpath(os.fsdecode(link.target))
