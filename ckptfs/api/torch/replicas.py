"""Tells the tensors that ranks have alike from those that only share a name. torch keeps one copy of either."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ckptfs.api.state import tensors
from ckptfs.api.state.encoding import Encoder
from ckptfs.api.state.frameworks import is_sharded, shards
from ckptfs.api.steps import file_layout
from ckptfs.api.torch.messages import Channel
from ckptfs.errors import UsageError

_BLOCK = 1 << 16  # words that fit a CPU's cache
_DEVICE_BLOCK = 1 << 22

Fingerprints = dict[tuple[str, str, tuple[int, ...]], Hashable]  # by object, tensor and a shard's corner


def fingerprints(encoders: Mapping[str, Encoder]) -> Fingerprints:
    """Fingerprints the tensors that other ranks may have too, but for those that DDP or a full sharding covers."""
    replicated = _replicated([holder for encoder in encoders.values() for holder in encoder.holders])
    found: Fingerprints = {}
    for name, encoder in encoders.items():
        for key, tensor in encoder.tensors.items():
            if key not in encoder.shared:
                found[name, key, ()] = None
            elif not is_sharded(tensor):
                if tensors.identity(tensor) not in replicated:
                    found[name, key, ()] = tuple(tensor.shape), str(tensor.dtype), _fingerprint(tensor)
            elif _ranks_with(tensor) < dist.get_world_size():
                for local, corner in shards(tensor):
                    found[name, key, tuple(corner)] = tuple(tensor.shape), str(tensor.dtype), _fingerprint(local)
    return found


def state(encoders: Mapping[str, Encoder], ours: Fingerprints, channel: Channel) -> dict[str, dict[str, Any]]:
    """The state dict for torch to save, with a name for each rank where a tensor differs. All ranks must call it.

    Rank 0's buffers and other objects keep their names, and so serve any number of ranks. Its part of a weight cannot.
    """
    first = channel.from_first(ours)
    news = {place: found for place, found in ours.items() if place not in first or first[place] != found}
    differing = channel.ask(news if channel.rank else ours, _differing)
    if sharded := min((f"{name}.{key}" for name, key, corner in differing if corner), default=""):
        raise UsageError(
            f"cannot save {sharded!r}: groups of ranks shard different values under that name; "
            "give each pipeline stage names of its own"
        )
    rank, groups = dist.get_rank(), defaultdict[str, dict[str, Any]](dict)
    for name, encoder in encoders.items():
        trained = {tensors.identity(tensor) for _, tensor in _trained(encoder.holders)} if differing else set()
        for key, tensor in encoder.tensors.items():
            differs = (name, key, ()) in differing
            is_own = (differs or key not in encoder.shared) if rank else differs and tensors.identity(tensor) in trained
            group, key = (file_layout.RANKS, f"{rank}.{name}.{key}") if is_own else (name, key)
            groups[group][key] = tensor
    return groups


def _differing(ranks: Sequence[Fingerprints]) -> set[tuple[str, str, tuple[int, ...]]]:
    seen = defaultdict(set)
    for theirs in ranks:
        for place, fingerprint in theirs.items():
            seen[place].add(fingerprint)
    return {place for place, found in seen.items() if len(found) > 1}


def _trained(holders: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """The parameters of modules and the state of optimizers, each after the parameter that it goes with."""
    for holder in holders:
        if isinstance(holder, torch.nn.Module):
            yield from ((parameter, parameter) for parameter in holder.parameters())
        else:
            states = ((key, values) for key, values in holder.state.items() if isinstance(values, Mapping))
            yield from ((key, each) for key, values in states for each in values.values() if torch.is_tensor(each))


def _replicated(holders: Sequence[Any]) -> set[Hashable]:
    """The tensors that DDP keeps equal on all ranks. It takes rank 0's buffers where they differ."""
    kept = {
        tensor
        for holder in holders
        for wrapper in (holder.modules() if isinstance(holder, torch.nn.Module) else ())
        if isinstance(wrapper, torch.nn.parallel.DistributedDataParallel)
        and wrapper.process_group.size() == dist.get_world_size()
        for name, tensor in (*wrapper.module.named_parameters(), *wrapper.module.named_buffers())
        if name not in wrapper.parameters_to_ignore
    }
    return set(map(tensors.identity, (*kept, *(each for parameter, each in _trained(holders) if parameter in kept))))


def _ranks_with(tensor: Any) -> int:
    return int((tensor.device_mesh if hasattr(tensor, "device_mesh") else tensor._process_group).size())


def _fingerprint(tensor: Any) -> int:
    """A sum of all its words with random factors, taken on its device: a digest would need the bytes on the CPU."""
    data = tensors.torch_bytes(tensor)
    if data.numel() % 4 or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(-data.numel() % 4)])
    words = data.view(torch.int32)
    factors = _factors(data.device)
    sums = [(block * factors[: len(block)]).sum() for block in words.split(len(factors))]
    return hash(tuple(torch.stack(sums).tolist()))


@functools.cache
def _factors(device: Any) -> Any:
    size, generator = _BLOCK if device.type == "cpu" else _DEVICE_BLOCK, torch.Generator("cpu").manual_seed(0)
    return torch.randint(1 << 62, (size,), generator=generator, device="cpu").to(device)
