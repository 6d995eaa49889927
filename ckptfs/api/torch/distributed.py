"""Saving under torch.distributed. torch plans who writes what; the bytes are read later, with no further collective."""

import functools
import io
import pickle
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult

from ckptfs.adapters.arrays import nbytes
from ckptfs.adapters.layout import Source
from ckptfs.adapters.sources import BytesSource, Concat, Segment
from ckptfs.api.state.tensors import Stage
from ckptfs.errors import CkptfsError


@dataclass(frozen=True)
class Shards:
    token: str  # the same on all ranks, and new for each save
    files: dict[str, Source]


def shards(state: Mapping[str, Mapping[str, Any]], stage: Stage, step: int) -> Shards:
    """This rank's files of a checkpoint of `state`. All ranks must call it."""
    proposals = gather((step, secrets.token_hex(8)))
    if len({number for number, _ in proposals}) > 1:
        raise CkptfsError(f"the ranks are saving different steps: {[number for number, _ in proposals][:16]}")
    writer = _Writer(stage)
    # Rank 0's copy of what all ranks have is the one that DDP itself keeps, where buffers differ.
    planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
    try:
        dcp.save(dict(state), storage_writer=writer, planner=planner, process_group=_group())
    except dcp.CheckpointException as error:  # not an Exception, so callers would miss it
        raise CkptfsError(f"cannot save step {step}: {next(iter(error.failures.values()))[0]}") from error
    return Shards(proposals[0][1], writer.files)


def gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=_group())
    return values


def any_rank(flags: list[bool]) -> list[bool]:
    """Whether each flag is set on some rank."""
    shared = torch.tensor(flags, dtype=torch.uint8, device="cpu")
    dist.all_reduce(shared, dist.ReduceOp.MAX, group=_group())
    return [bool(flag) for flag in shared.tolist()]


@contextmanager
def together(what: str = "save") -> Iterator[None]:
    """Waits for all ranks at the end, and fails on each if it failed on one."""
    try:
        yield
    except Exception as error:
        gather(str(error) or type(error).__name__)
        raise
    for rank, failure in enumerate(gather("")):
        if failure:
            raise CkptfsError(f"the {what} failed on rank {rank}: {failure}")


def _group() -> Any:
    return _gloo_beside(dist.group.WORLD)


@functools.lru_cache(1)
def _gloo_beside(world: Any) -> Any:
    """A group on the CPU, so that agreeing on a flag does not wait for the GPU."""
    return world if dist.get_backend(world) == "gloo" else dist.new_group(backend="gloo")


class _Writer(dcp.StorageWriter):  # type: ignore[misc]
    """Lays out the files that torch's FileSystemWriter would write."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self.files: dict[str, Source] = {}

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return [replace(plan, storage_data=f"__{rank}_0.distcp") for rank, plan in enumerate(plans)]

    def write_data(self, plan: Any, planner: Any) -> Any:
        segments: list[Segment] = []
        results, offset = [], 0
        for item in plan.items:
            array = self._stage(item.index.fqn, planner.resolve_data(item))
            before, after = _frame(array.dtype, array.shape)
            size = len(before) + nbytes(array) + len(after)
            results.append(WriteResult(item.index, size, _StorageInfo(plan.storage_data, offset, size)))
            segments += before, (nbytes(array), array.open), after
            offset += size
        if segments:
            self.files[plan.storage_data] = Concat(segments)
        future = torch.futures.Future()
        future.set_result(results)
        return future

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        metadata.storage_data = {result.index: result.storage_data for each in results for result in each}
        self.files[".metadata"] = BytesSource(pickle.dumps(metadata))  # the format's own index

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def reset(self, checkpoint_id: Any = None) -> None:
        """There is no place to go back to."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """All ranks do the same."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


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
