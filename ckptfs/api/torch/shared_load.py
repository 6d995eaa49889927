"""Loading the tensors that all ranks want: one rank fetches each chunk, and broadcasts it over the process group."""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from ckptfs.api.state.tensor_fetch import Extent, Job, TensorFetch
from ckptfs.api.torch.messages import Channel, has_cpu_backend
from ckptfs.store.backends.interface import Bytes
from ckptfs.store.data.chunks import UncachedChunks
from ckptfs.store.log.entries import Piece
from ckptfs.store.log.records import digest_of
from ckptfs.store.store import Store

_BATCH = 8 << 20
_BATCHES_AHEAD = 6  # of a rank's own


@dataclass
class _Batch:
    """The chunks of one broadcast."""

    sizes: dict[bytes, int] = field(default_factory=dict)  # by digest
    kept: set[bytes] = field(default_factory=set)  # those that belong in the cache
    size: int = 0


class _Stopped(Exception):
    """Another rank has failed."""


def load_common(fetch: TensorFetch, store: Store, channel: Channel, targets: Iterable[Any]) -> None:
    """Run those jobs of `fetch` that every rank has. `targets` are the tensors that are being loaded into.

    All ranks call it inside `channel.together`, which tells the others of an error here.
    """
    device = _device(targets)
    own = _by_place(fetch.jobs) if device else {}
    places = channel.from_first(list(own))
    has = sum(1 << number for number, place in enumerate(places) if place in own)
    all_have = channel.ask(has, lambda masks: functools.reduce(operator.and_, masks))
    if not (jobs := [own[place] for number, place in enumerate(places) if all_have >> number & 1]):
        return
    exchange = _Exchange(store, [extent for job in jobs for extent in job.stored.extents], device)
    channel.ask(None, lambda _: None)  # no rank may fail from here on but as `stop` has it
    try:
        fetch.run_from(jobs, exchange.read)
    except _Stopped:
        return channel.ask(None, lambda _: None)  # raises the other rank's error
    except Exception:
        exchange.stop()
        raise


def _device(targets: Iterable[Any]) -> Any:
    """Return where the group can broadcast from, or None. The current GPU may be the first one on every rank."""
    if has_cpu_backend():
        return torch.device("cpu")
    used = (tensor.device for tensor in targets if isinstance(tensor, torch.Tensor))
    usable = (device for device in used if f"{device.type}:" in dist.get_backend_config())
    return dist.group.WORLD.bound_device_id or next(usable, None)


def _by_place(jobs: Sequence[Job]) -> dict[bytes, Job]:
    """Key jobs by the bytes that they read. Those of external objects are left out: they have no hashes to check."""
    found, seen = {}, Counter[bytes]()
    for job in jobs:
        if (extents := job.stored.extents) and not any(extent.content.key for extent in extents):
            place = repr([(extent.content.id, extent.offset, extent.length) for extent in extents]).encode()
            seen[place] += 1
            found[digest_of(b"%d" % seen[place] + place)[:16]] = job
    return found


class _Exchange:
    """Reads extents in an order that all ranks have. Their chunks make batches, which the ranks fetch in turn."""

    def __init__(self, store: Store, extents: Sequence[Extent], device: Any) -> None:
        self._store, self._device = store, device
        self._chunks = UncachedChunks(store.chunks)
        self._rank, self._world = dist.get_rank(), dist.get_world_size()
        for content in {extent.content.id: extent.content for extent in extents}.values():
            store.expect_read(content)
        self._batches: list[_Batch] = []
        for extent in extents:
            for piece, _, _ in self._parts(extent):
                self._plan(piece, extent.once)
        self._done = 0  # the number of batches that were broadcast
        self._present: dict[bytes, Bytes] = {}
        self._is_broken = False
        for batch in self._batches[self._rank :: self._world][:_BATCHES_AHEAD]:
            self._chunks.prefetch(batch.sizes)

    def read(self, extents: tuple[Extent, ...]) -> Iterator[Bytes]:
        for piece, start, end in itertools.chain.from_iterable(map(self._parts, extents)):
            if piece.digest and piece.digest not in self._present:
                self._advance()
            data = self._present[piece.digest] if piece.digest else piece.literal
            yield memoryview(data)[start:end] if data else bytes(end - start)

    def stop(self) -> None:
        """Take part until this rank's next turn, and then tell the others to stop. They would otherwise hang."""
        with suppress(_Stopped):
            while self._done < len(self._batches) and not self._is_broken:
                self._broadcast(np.zeros(self._batches[self._done].size + 1, np.uint8))

    def _parts(self, extent: Extent) -> Iterator[tuple[Piece, int, int]]:
        file, end = self._store.pieces(extent.content), extent.offset + extent.length
        for number in file.covering(extent.offset, end):
            piece, start = file.pieces[number], file.starts[number]
            yield piece, max(extent.offset - start, 0), min(end - start, piece.size)

    def _plan(self, piece: Piece, once: bool) -> None:
        if not piece.digest or (self._batches and piece.digest in self._batches[-1].sizes):
            return
        if not self._batches or self._batches[-1].size + piece.size > _BATCH:
            self._batches.append(_Batch())
        batch = self._batches[-1]
        batch.sizes[piece.digest] = piece.size
        batch.size += piece.size
        batch.kept.update(() if once else [piece.digest])

    def _advance(self) -> None:
        """Get the next batch. A chunk that arrives with another hash is fetched from the store."""
        batch, is_own = self._batches[self._done], self._done % self._world == self._rank
        message = np.empty(batch.size + 1, np.uint8)
        places = itertools.pairwise([0, *itertools.accumulate(batch.sizes.values())])
        self._present = dict(zip(batch.sizes, (message.data[start:end] for start, end in places), strict=True))
        if is_own:
            for later in self._batches[self._done + _BATCHES_AHEAD * self._world :][:1]:
                self._chunks.prefetch(later.sizes)
            for digest, place in self._present.items():
                np.frombuffer(place, np.uint8)[:] = np.frombuffer(self._chunks.get(digest), np.uint8)
            self._store.chunks.forget(batch.sizes)
            message[-1] = 1
        self._broadcast(message)
        for digest, data in self._present.items():
            if not is_own and digest_of(data) != digest:
                self._present[digest] = self._chunks.get(digest)
        self._store.cache.put({digest: self._present[digest] for digest in batch.kept})

    def _broadcast(self, message: NDArray[np.uint8]) -> None:
        """Send or fill `message`, whose last byte is 0 if its sender has failed."""
        sender, self._is_broken = self._done % self._world, True
        host = torch.from_numpy(message)
        carrier = host if self._device.type == "cpu" else torch.empty_like(host, device=self._device)
        if sender == self._rank:
            carrier.copy_(host)
        dist.broadcast(carrier, sender)
        host.copy_(carrier)
        if not message[-1]:
            raise _Stopped
        self._done, self._is_broken = self._done + 1, False
