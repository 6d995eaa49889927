"""Saving under torch.distributed. torch plans who writes what; the bytes are read later, with no further collective."""

import functools
import io
import pickle
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from ckptfs.adapters.arrays import nbytes
from ckptfs.adapters.layout import Source
from ckptfs.adapters.sources import BytesSource, Concat, Segment
from ckptfs.api.state.tensors import Stage
from ckptfs.api.torch.messages import Channel
from ckptfs.errors import CkptfsError


def shards(state: Mapping[str, Mapping[str, Any]], stage: Stage, channel: Channel) -> dict[str, Source]:
    """This rank's files of a checkpoint of `state`, laid out as torch's FileSystemWriter would. All ranks call it."""
    # Rank 0's copy of what all ranks have is the one that DDP itself keeps, where buffers differ.
    planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
    planner.set_up_planner(dict(state), is_coordinator=not channel.rank)
    metadata: Any = None

    def plan_all(plans: list[Any]) -> list[list[tuple[int, Any]]]:
        """Each rank is told which of its items to write, and their places in the index."""
        nonlocal metadata
        try:
            final, metadata = planner.create_global_plan(plans)
        except ValueError as error:
            raise CkptfsError(f"the ranks' tensors do not fit together: {error}") from error
        numbers = [{item.index: number for number, item in enumerate(plan.items)} for plan in plans]
        return [[(own[it.index], it.index) for it in plan.items] for own, plan in zip(numbers, final, strict=True)]

    plan = _beyond_first(planner.create_local_plan(), channel)
    items = [replace(plan.items[number], index=index) for number, index in channel.ask_own(plan, plan_all)]
    segments: list[Segment] = []
    places, offset = [], 0
    for item, array in zip(items, stage([planner.resolve_data(item) for item in items]), strict=True):
        before, after = _frame(array.dtype, array.shape)
        places.append((item.index, offset, size := len(before) + nbytes(array) + len(after)))
        segments += before, (nbytes(array), array.open), after
        offset += size
    files: dict[str, Source] = {_file_of(channel.rank): Concat(segments)} if segments else {}

    def finish(ranks: list[list[tuple[Any, int, int]]]) -> None:
        named = ((_file_of(rank), theirs) for rank, theirs in enumerate(ranks))
        metadata.storage_data = {at: _StorageInfo(name, *place) for name, theirs in named for at, *place in theirs}
        files[".metadata"] = BytesSource(pickle.dumps(metadata))  # the format's own index

    channel.ask(places, finish)
    return files


def _beyond_first(plan: Any, channel: Channel) -> Any:
    """Leave out what rank 0 has too, or it would gather a copy of the whole plan from each replica."""
    indexes, names = channel.from_first(({item.index for item in plan.items}, set(plan.planner_data)))
    if not channel.rank:
        return plan
    items = [item for item in plan.items if item.index not in indexes]
    return replace(plan, items=items, planner_data={k: path for k, path in plan.planner_data.items() if k not in names})


def _file_of(rank: int) -> str:
    return f"__{rank}_0.distcp"


@functools.lru_cache(1024)
def _frame(dtype: str, shape: tuple[int, ...]) -> tuple[bytes, bytes]:
    """What torch.save writes before and after the bytes of such a tensor."""
    file = _GapRecorder()
    with torch.serialization.skip_data():
        torch.save(torch.empty(shape, dtype=getattr(torch, dtype), device="cpu"), file)
    return file.getvalue()[: file.gap], file.getvalue()[file.gap :]


class _GapRecorder(io.BytesIO):
    """Notes where torch seeks past the tensor's bytes."""

    gap = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self.gap = self.tell()
        return self.gap
