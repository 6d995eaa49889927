import random

from ckptfs.store.log import entries
from ckptfs.store.log.entries import Directory, Symlink


def test_a_directory_tells_what_differs_from_any_relative_or_stranger(monkeypatch):
    monkeypatch.setattr(entries, "_LARGE", 6)
    monkeypatch.setattr(entries, "_MAX_CHANGES", 5)
    rng, names, family = random.Random(0), list("abcdefghijkl"), [Directory()]
    for number in range(2000):
        parent = rng.choice(family[-3:])
        parent = parent if number % 50 else Directory(children=parent.children)
        edit = {name: rng.choice([None, Symlink(b"x", number), Symlink(b"y", 0)]) for name in rng.sample(names, 2)}
        family.append(new := parent.edited(edit, 0o755, 0))
        for old in parent, rng.choice(family[-20:]):
            differing = [name for name in names if new.children.get(name) is not old.children.get(name)]
            assert sorted(new.changed_since(old)) == sorted(old.changed_since(new)) == differing
