"""runs/ on a kernel mount against a real directory, under random operations."""

import errno
import fcntl
import itertools
import mmap
import os
import random
import stat

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from tests.storing import SOAK

PATHS = st.sampled_from(["a", "b", "c", "d", "d/a", "d/b", "d/e", "d/e/a", "a/a", "b/e"])
OFFSETS = st.sampled_from([0, 0, 1, 100, 4095, 4096, 70_000, (4 << 20) - 3])
DATA = st.builds(
    lambda seed, size: random.Random(seed).randbytes(size), st.integers(0, 9), st.sampled_from([1, 9, 5000])
)
ACCESS = [os.O_RDONLY, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, os.O_RDWR | os.O_CREAT, os.O_RDWR]
FLAGS = st.sampled_from([*ACCESS, os.O_WRONLY | os.O_CREAT | os.O_APPEND, os.O_RDWR | os.O_CREAT | os.O_EXCL])
WHICH = st.integers(0, 5)


def contents(root, times=False):
    found = {}
    for path in root.rglob("*"):
        status = path.lstat()
        body = os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
        assert body is None or len(body) == status.st_size
        dated = status.st_mtime_ns if times or status.st_mtime_ns < 1000 else None
        found[path.relative_to(root)] = (status.st_mode, body and hash(body), dated)
    return found


@pytest.mark.parametrize("flags", [(), ("--write-back",)])
def test_random_operations_give_what_a_disk_gives_here_and_on_another_mount(mount, tmp_path, flags):
    here, there = (mount(*flags, store=tmp_path / "store") for _ in range(2))
    numbers = itertools.count()

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.name = str(next(numbers))
            self.roots = (tmp_path / self.name, here.runs / self.name)
            self.open = []
            for root in self.roots:
                (root / "d/e").mkdir(parents=True)
                (root / "b").write_bytes(b"there from the start")

        def both(self, action, arguments=None):
            def outcome(argument):
                try:
                    return action(argument)
                except OSError as error:
                    return errno.errorcode[error.errno]

            expected, found = map(outcome, arguments or self.roots)
            assert found == expected

        def on_open(self, which, action):
            self.both(action, self.open[which % len(self.open)])

        @rule(path=PATHS, flags=FLAGS)
        def open_file(self, path, flags):
            opened = []
            self.both(lambda root: opened.append(os.open(root / path, flags, 0o640)))
            self.open += [opened] if opened else []

        @rule(path=PATHS, data=DATA, mode=st.sampled_from(["wb", "ab"]))
        def write_file(self, path, data, mode):
            def write(root):
                with open(root / path, mode) as file:
                    file.write(data)

            self.both(write)

        @precondition(lambda self: self.open)
        @rule(which=WHICH, offset=OFFSETS, data=DATA, action=st.sampled_from(["write", "write", "truncate", "map"]))
        def change(self, which, offset, data, action):
            def through_mapping(fd):
                if offset + len(data) <= os.fstat(fd).st_size and stat.S_ISREG(os.fstat(fd).st_mode):
                    with mmap.mmap(fd, 0) as mapped:
                        mapped[offset : offset + len(data)] = data
                        os.utime(fd)  # when a mapping moves the mtime is not specified

            actions = {"write": lambda fd: os.pwrite(fd, data, offset), "truncate": lambda fd: os.ftruncate(fd, offset)}
            self.on_open(which, actions.get(action, through_mapping))

        @precondition(lambda self: self.open)
        @rule(which=WHICH, offset=OFFSETS)
        def read(self, which, offset):
            self.on_open(which, lambda fd: (os.pread(fd, 9000, offset), os.fstat(fd).st_size))

        @precondition(lambda self: self.open)
        @rule(which=WHICH, action=st.sampled_from([os.fsync, lambda fd: os.close(os.dup(fd))]))
        def sync(self, which, action):
            self.on_open(which, action)

        @precondition(lambda self: self.open)
        @rule(which=WHICH)
        def close(self, which):
            self.both(os.close, self.open.pop(which % len(self.open)))

        @rule(path=PATHS, action=st.sampled_from([os.mkdir, os.rmdir, os.unlink]))
        def change_name(self, path, action):
            self.both(lambda root: action(root / path))

        @rule(source=PATHS, to=PATHS)
        def rename(self, source, to):
            self.both(lambda root: os.rename(root / source, root / to))

        @rule(path=PATHS, to=st.sampled_from(["b", "nowhere"]))
        def symlink(self, path, to):
            self.both(lambda root: os.symlink(to, root / path))

        @rule(path=PATHS, size=OFFSETS)
        def truncate(self, path, size):
            self.both(lambda root: os.truncate(root / path, size))

        @rule(path=PATHS, mode=st.sampled_from([0o700, 0o755]))
        def chmod(self, path, mode):
            self.both(lambda root: os.chmod(root / path, mode))

        @rule(path=PATHS, time=st.integers(1, 999))
        def utime(self, path, time):
            self.both(lambda root: os.utime(root / path, ns=(time, time), follow_symlinks=False))

        @invariant()
        def same_tree(self):
            self.both(contents)

        def teardown(self):
            for fd in itertools.chain(*self.open):
                os.close(fd)
            here.flush()
            assert contents(there.runs / self.name) == contents(self.roots[0])

    chosen = settings(
        derandomize=True,
        database=None,
        phases=[Phase.generate],  # shrinking on a mount takes minutes
        max_examples=50 * SOAK,
        stateful_step_count=30,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Machine, settings=chosen)


def test_flock_holds_within_a_machine(mount):
    path = mount().runs / "lock"
    with open(path, "w") as first, open(path) as second:
        fcntl.flock(first, fcntl.LOCK_EX)
        with pytest.raises(BlockingIOError):
            fcntl.flock(second, fcntl.LOCK_SH | fcntl.LOCK_NB)


def test_statfs_tells_the_room_in_the_spool(mount):
    here = mount()
    assert os.statvfs(here.runs).f_blocks == os.statvfs(here.cache).f_blocks


def test_any_name_that_a_disk_takes_is_kept(mount):
    here, names = mount(), [b"\xff\xfe", b"new\nline", b" ", b"x" * 255, "é".encode(), b".ckptfs", b"-rf"]
    for name in names:
        (here.runs / os.fsdecode(name)).write_bytes(name)
    with pytest.raises(OSError, match="too long"):
        (here.runs / ("x" * 256)).touch()
    assert {os.fsencode(path.name): path.read_bytes() for path in mount().runs.iterdir()} == {n: n for n in names}


def test_a_hole_costs_nothing(mount):
    here = mount()
    with open(here.runs / "sparse", "wb") as file:
        file.seek(50 << 30)
        file.write(b"end")
    assert here.status()["sent_bytes"] < 1 << 20
    with open(mount().runs / "sparse", "rb") as file:
        file.seek(-6, os.SEEK_END)
        assert file.read() == b"\0\0\0end"


def test_a_directorys_mtime_moves_when_its_names_change(mount):
    here = mount()
    for name in ("first", "second"):
        (here.runs / name).mkdir()
    for name in ("second", "first"):
        (here.runs / name / "file").write_text("")
    for runs in (here.runs, mount().runs):
        assert [path.name for path in sorted(runs.iterdir(), key=os.path.getmtime)] == ["second", "first"]
