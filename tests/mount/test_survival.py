"""Two mounts under random saves, syncs, kills and local faults, against a model of what must survive."""

import os
import random
from contextlib import ExitStack, suppress

import pytest

from ckptfs.store.verification import verify
from tests import local_faults
from tests.local_faults import COMPLAINTS, succeeds
from tests.servers import wait_until
from tests.storing import SOAK, read_all

NAMES = "abcd"


class Machine:
    """A mount, and for each name in its own directory the values that it may have. None is a name that is absent.

    `stored` is for the store alone, as after the loss of the machine. `kept` is for the store with the spool.
    """

    def __init__(self, name, here, write_back, rng, observer):
        self.name, self.here, self.write_back, self.rng, self.observer = name, here, write_back, rng, observer
        self.directory = here.runs / name
        self.directory.mkdir()
        here.flush()
        self.stored = {name: {None} for name in NAMES}
        self.kept = {name: {None} for name in NAMES}
        self.fault = ExitStack()
        self.is_faulty = False

    def acknowledged(self, changes, waits):
        for name, values in changes.items():
            self.kept[name] = set(values)
            self.stored[name] = set(values) if waits else self.stored[name] | values

    def attempt(self, action, changes, waits):
        """A change that fails may still happen, but only whole."""
        if succeeds(action):
            self.acknowledged(changes, waits and not self.write_back)
            return True
        assert self.is_faulty
        for name, values in changes.items():
            self.kept[name] |= values
            self.stored[name] |= values
        return False

    def all_is_stored(self):
        self.stored = {name: set(values) for name, values in self.kept.items()}

    def data(self):
        return self.rng.randbytes(self.rng.choice([1, 3000, 70_000, 600_000]))

    def existing(self):
        """A name whose value is certain, and that value."""
        certain = [(name, *values) for name, values in self.kept.items() if len(values) == 1 and None not in values]
        return self.rng.choice(certain) if certain else (None, None)

    def overwrite(self):
        name, old = self.existing()
        data = self.data()
        if old:
            self.attempt(lambda: (self.directory / name).write_bytes(data), {name: {data}}, waits=True)

    def replace(self):
        name, data, temporary = self.rng.choice(NAMES), self.data(), self.directory / f"{self.rng.random()}.tmp"

        def action():
            temporary.write_bytes(data)
            os.rename(temporary, self.directory / name)

        self.attempt(action, {name: {data}}, waits=True)

    def edit_and_fsync(self):
        name, old = self.existing()
        if old:
            offset, patch = self.rng.randrange(len(old)), self.rng.randbytes(100)

            def action():
                with open(self.directory / name, "r+b") as file:
                    file.seek(offset)
                    file.write(patch)
                    file.flush()
                    os.fsync(file.fileno())

            if self.attempt(action, {name: {old[:offset] + patch + old[offset + 100 :]}}, waits=True):
                self.all_is_stored()

    def rename(self):
        name, old = self.existing()
        if old:
            to = self.rng.choice([other for other in NAMES if other != name])
            changes = {name: {None}, to: {old}}
            self.attempt(lambda: os.rename(self.directory / name, self.directory / to), changes, waits=True)

    def unlink(self):
        name, old = self.existing()
        if old:
            self.attempt((self.directory / name).unlink, {name: {None}}, waits=False)

    def fsync_a_clean_file(self):
        name, old = self.existing()
        if old and not self.is_faulty:
            with open(self.directory / name, "rb") as file:
                os.fsync(file.fileno())
            self.all_is_stored()

    def start_a_fault(self):
        self.fault.close()
        self.is_faulty = True
        fault = self.rng.choice([fault for fault in local_faults.FAULTS if fault is not local_faults.emptied])
        self.fault.enter_context(fault(self.here))

    def empty_the_cache(self):
        if not self.is_faulty:
            self.settle()  # the daemon cannot keep what is taken from it just before it is killed
            self.fault.enter_context(local_faults.emptied(self.here))

    def kill(self):
        """With a file half overwritten."""
        name, old = self.existing()
        with suppress(OSError), ExitStack() as opened:
            if old:
                opened.enter_context(open(self.directory / name, "wb", buffering=0)).write(b"half")
            self.here.kill()
        self.here.kill()
        self.fault.close()
        self.check(self.stored)
        self.here.start()
        self.settle()

    def settle(self):
        self.fault.close()
        self.is_faulty = False
        wait_until(lambda: not self.here.status()["errors"])
        self.here.flush()
        self.kept = {name: {value} for name, value in self.check(self.kept).items()}
        self.all_is_stored()

    def check(self, allowed):
        files = read_all(self.observer)
        found = {name: files.get(f"{self.name}/{name}") for name in NAMES}
        assert [name for name in NAMES if found[name] not in allowed[name]] == []
        return found

    def is_shown_by(self, reader):
        for name, values in (self.kept if reader is self else self.stored).items():
            path = reader.here.runs / self.name / name
            try:
                assert path.read_bytes() in values, path
            except FileNotFoundError:
                assert None in values, path


WEIGHTS = {
    Machine.overwrite: 5,
    Machine.replace: 6,
    Machine.edit_and_fsync: 3,
    Machine.rename: 3,
    Machine.unlink: 1,
    Machine.fsync_a_clean_file: 2,
    Machine.start_a_fault: 2,
    Machine.empty_the_cache: 1,
    Machine.settle: 3,
    Machine.kill: 1,
}


@pytest.mark.timeout(300)
@pytest.mark.parametrize("seed", range(2 * SOAK))
def test_what_was_acknowledged_survives_and_what_failed_harms_nothing(mount, connect, tmp_path, seed):
    rng, store = random.Random(seed), str(tmp_path / "store")
    with ExitStack() as cleanup:
        machines = []
        for name, flags in (("waits", ()), ("write-back", ("--write-back",))):
            home = cleanup.enter_context(local_faults.small_disk(tmp_path / name, "32m"))
            here = mount(*flags, store=store, home=home)
            here.expected += COMPLAINTS
            cleanup.callback(here.remove)
            machines.append(Machine(name, here, bool(flags), rng, connect(store)))
            cleanup.enter_context(machines[-1].fault)
        for action in rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=120):
            machine, reader = rng.choice(machines), rng.choice(machines)
            action(machine)
            if not reader.is_faulty:
                machine.is_shown_by(reader)
        for machine in machines:
            machine.settle()
            assert machine.here.surprises() == []
    assert verify(connect(store)).files == []
