"""Small messages among the ranks, through the key-value store that every process group has.

That store works whatever the group's backend is, and from any thread. A collective does neither: NCCL's wait for the
GPU and must keep one order with those of training, and a new gloo group binds to what the host name resolves to.
"""

import functools
import itertools
import pickle
import secrets
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ckptfs.errors import CkptfsError

T = TypeVar("T")

_MAX_PART = 4 << 20  # torch's server refuses a value of more than 8 MiB
_HEADER = struct.Struct("<II")  # of a part: its rank and its length
_LEFT = -(1 << 40)  # added to a rank's count of heartbeats
_FAREWELL_SECONDS = 10.0


class RankLost(CkptfsError):
    """A rank has died, or does not make the call that the others wait in."""


@dataclass(frozen=True)
class _Failure:
    rank: int
    text: str


class Team:
    """All ranks, for the length of a `with` block that they enter together.

    Each rank shows that it is alive, so a slow upload is waited for and a dead rank is not. `main` is for the thread
    that entered the block, and `uploads` for any one other.
    """

    def __init__(self, deadline: float) -> None:
        self.rank: int = dist.get_rank()
        self.world: int = dist.get_world_size()
        if has_cpu_backend():  # which notices at once if a rank has died before it had a heartbeat
            self.any_rank([False])
        store, numbers = _job_store(dist.group.WORLD)
        self.store = dist.PrefixStore(str(next(numbers)), store)
        self.main, self.uploads = Channel(self, "main", store.timeout.total_seconds()), Channel(self, "uploads")
        self._deadline = deadline
        self._beats: dict[int, tuple[int, float]] = {}  # each rank's count, and when it was first seen
        self._lost: set[int] = set()
        self._problem = ""
        self._stop = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="ckptfs-heartbeat", daemon=True)

    def __enter__(self) -> "Team":
        self.store.add(f"beats/{self.rank}", 1)
        self._heart.start()
        return self

    def __exit__(self, *error: object) -> None:
        """Rank 0 stays until the others have their last answer, since the store may end with its process."""
        self._stop.set()
        self._heart.join()
        with suppress(RuntimeError):  # torch's, for a store that is gone
            if self.rank:
                self.store.add("left", 1)
                return
            others, end = self.world - 1 - len(self._lost), time.monotonic() + min(self._deadline, _FAREWELL_SECONDS)
            _poll(lambda: self.store.add("left", 0) >= others or time.monotonic() > end)
            if self.store.add("left", 0) == self.world - 1:
                beats = (f"beats/{rank}" for rank in range(self.world))
                for key in ("left", *beats, *self.main.keys, *self.uploads.keys):
                    self.store.delete_key(key)

    def any_rank(self, flags: list[bool]) -> list[bool]:
        """Return whether each flag is set on some rank. A collective is quicker, if the group has one for the CPU."""
        if not has_cpu_backend():
            return self.main.ask(flags, lambda all_flags: [any(each) for each in zip(*all_flags, strict=True)])
        shared = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return [bool(flag) for flag in shared.tolist()]

    def wait_for(self, key: str, timeout: float | None) -> None:
        """Wait for a key that rank 0 sets or, on rank 0, that all the others do. After RankLost, every wait fails."""
        began = looked = time.monotonic()

        def is_set() -> bool:
            nonlocal looked
            if self._problem:
                raise RankLost(self._problem)
            now, problem = time.monotonic(), ""
            if now - looked > min(self._deadline / 8, 0.5 + self.world / 200):
                looked, problem = now, self._find_lost()
            if timeout and now - began > timeout:
                problem = problem or f"not all ranks made the same call within the group's timeout of {timeout:g} s"
            if self.store.check([key]):  # last, since a rank may set it and then leave
                return True
            self._problem = self._problem or problem
            return False

        try:
            _poll(is_set)
        except RankLost:
            self._stop.set()
            raise

    def _find_lost(self) -> str:
        """A rank with no heartbeat yet is still on its way to the block."""
        for rank in [0] if self.rank else range(1, self.world):
            count, now = self.store.add(f"beats/{rank}", 0), time.monotonic()
            if rank not in self._beats or self._beats[rank][0] != count:
                self._beats[rank] = count, now
            if count < 0:
                return f"rank {rank} has left, and the others still wait for it"
            if count and now - self._beats[rank][1] > self._deadline * 3 / 4:
                self._lost.add(rank)
                return f"rank {rank} has stopped answering"
        return ""

    def _beat(self) -> None:
        with suppress(RuntimeError):  # whoever waits will find that the store is gone
            while not self._stop.wait(self._deadline / 8):
                self.store.add(f"beats/{self.rank}", 1)
            self.store.add(f"beats/{self.rank}", _LEFT)


class Channel:
    """Rounds in which each rank sends rank 0 a value and gets an answer. All ranks make the same calls."""

    def __init__(self, team: Team, name: str, timeout: float | None = None) -> None:
        self.rank, self.world = team.rank, team.world
        self.keys: list[str] = []  # on rank 0: those of the last round, which others may still read
        self._team, self._store, self._timeout = team, team.store, timeout
        self._rounds = (f"{name}/{number}" for number in itertools.count())
        self._has_failed = False  # in a round, so that all ranks know

    def ask(self, value: Any, decide: Callable[[list[Any]], T]) -> T:
        """Return, on every rank, what `decide` makes on rank 0 of all ranks' values. If it raises, all ranks do."""
        answer: T = self._round(value, lambda values: [decide(values)])
        return answer

    def ask_own(self, value: Any, decide: Callable[[list[Any]], Sequence[T]]) -> T:
        """Like `ask`, where `decide` gives an answer for each rank."""
        answer: T = self._round(value, decide)
        return answer

    def from_first(self, value: T) -> T:
        """Return rank 0's value."""
        answer: T = self.ask(None, lambda _: value)
        return answer

    @contextmanager
    def together(self, what: str = "save") -> Iterator[None]:
        """Wait for all ranks at the end, and fail on each if it failed on one. The block may have rounds of its own."""
        self._has_failed = False
        try:
            yield
            self.ask(None, lambda _: None)
        except _FailedElsewhere as error:
            raise CkptfsError(f"the {what} failed on {error}") from None
        except Exception as error:
            if not self._has_failed:
                with suppress(CkptfsError):
                    self.ask(self._failure(error), lambda _: None)
            raise

    def _round(self, value: Any, decide: Callable[[list[Any]], Sequence[Any]]) -> Any:
        data = pickle.dumps(value)
        key, self._has_failed = next(self._rounds), True
        try:
            answer = self._follow(key, data) if self.rank else self._lead(key, value, decide)
        except dist.DistError as error:
            raise RankLost(f"the process group's store is gone, as when rank 0 has died: {error}") from error
        if isinstance(answer, _Failure):
            raise _FailedElsewhere(f"rank {answer.rank}: {answer.text}")
        self._has_failed = False
        return answer

    def _follow(self, key: str, data: bytes) -> Any:
        for part in _parts(data):
            self._store.append(f"{key}/values", _HEADER.pack(self.rank, len(part)) + part)
        if self._store.add(f"{key}/count", 1) == self.world - 1:
            self._store.set(f"{key}/all", b"1")
        self._team.wait_for(f"{key}/answers", self._timeout)
        return pickle.loads(self._store.get(f"{key}/{self.rank % int(self._store.get(f'{key}/answers'))}"))

    def _lead(self, key: str, own: Any, decide: Callable[[list[Any]], Sequence[Any]]) -> Any:
        try:
            self._team.wait_for(f"{key}/all", self._timeout)
            values = [own, *_values(self._store.get(f"{key}/values"))]
            for old in (*self.keys, f"{key}/values", f"{key}/count", f"{key}/all"):
                self._store.delete_key(old)
            self.keys = []
            answers = [each for each in values if isinstance(each, _Failure)][:1] or decide(values)
            pickled = [pickle.dumps(answer) for answer in answers]
        except Exception as error:
            self._answer(key, [pickle.dumps(self._failure(error))])
            raise
        self._answer(key, pickled)
        return answers[0]

    def _answer(self, key: str, answers: list[bytes]) -> None:
        for rank, data in enumerate(answers):
            for part in _parts(data):
                self._store.append(f"{key}/{rank}", part)
        self._store.set(f"{key}/answers", str(len(answers)))
        self.keys += [f"{key}/{name}" for name in ("answers", *range(len(answers)))]

    def _failure(self, error: Exception) -> _Failure:
        return _Failure(self.rank, str(error)[:2000] or type(error).__name__)


class _FailedElsewhere(CkptfsError):
    """Another rank has sent its error."""


def has_cpu_backend() -> bool:
    return "cpu:" in dist.get_backend_config()


@functools.lru_cache(1)
def _job_store(group: Any) -> tuple[Any, Iterator[int]]:
    """Return a part of the group's store that is this job's alone, and the numbers for its teams.

    torchrun keeps one store over restarts, so what a killed job left there must never pass for an answer.
    """
    store = dist.PrefixStore("ckptfs", dist.distributed_c10d._get_default_store())
    if hasattr(store, "clone"):  # a connection of its own, since torch's waits block the one that they use
        store = store.clone()
    token, end = secrets.token_hex(8), time.monotonic() + store.timeout.total_seconds()

    def wait(condition: Callable[[], bool]) -> None:
        _poll(lambda: condition() or time.monotonic() > end)
        if not condition():
            raise RankLost("not all ranks made the same call within the group's timeout")

    def has_joined(rank: int) -> bool:
        if store.check([f"hello/{rank}"]):
            store.set(f"welcome/{store.get(f'hello/{rank}').decode()}", token)
        return bool(store.check([f"{token}/joined/{rank}"]))

    if rank := group.rank():
        store.set(f"hello/{rank}", token)
        wait(lambda: store.check([f"welcome/{token}"]))
        token = store.get(f"welcome/{token}").decode()
        store.set(f"{token}/joined/{rank}", b"1")
    else:
        waiting = set(range(1, group.size()))

        def have_all_joined() -> bool:
            waiting.difference_update([rank for rank in waiting if has_joined(rank)])
            return not waiting

        wait(have_all_joined)
    return dist.PrefixStore(token, store), itertools.count()


def _poll(is_done: Callable[[], bool]) -> None:
    """Ask less often as the wait grows, and in a large job. The store's own wait could not look for dead ranks."""
    began, shortest = time.monotonic(), 1e-4 + 2e-5 * dist.get_world_size() if dist.is_initialized() else 1e-2
    while not is_done():
        time.sleep(min(shortest + (time.monotonic() - began) / 16, 0.02 + 20 * shortest))


def _parts(data: bytes) -> Iterator[bytes]:
    return (data[start : start + _MAX_PART] for start in range(0, len(data), _MAX_PART))


def _values(data: bytes) -> list[Any]:
    """Return the values of ranks 1 and up, whose parts may lie in any order among one another's."""
    parts, position = defaultdict(list), 0
    while position < len(data):
        rank, length = _HEADER.unpack_from(data, position)
        position += _HEADER.size + length
        parts[rank].append(memoryview(data)[position - length : position])
    return [pickle.loads(b"".join(parts[rank])) for rank in sorted(parts)]
