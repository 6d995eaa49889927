"""The memory that a Checkpointer copies a step into."""

import itertools
import logging
import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfs.adapters.arrays import nbytes
from ckptfs.adapters.dtypes import numpy_dtype
from ckptfs.adapters.layout import Array
from ckptfs.api.state import tensors
from ckptfs.api.state.frameworks import is_a

log = logging.getLogger(__name__)

_ALIGNMENT = 64
_SPARE = 64  # one part in this many is spare, so that a state that grows a little needs no new buffer


class Buffer:
    """One block of about the state's size, used by each save: fresh pages, and pinning them, cost most of a copy."""

    def __init__(self) -> None:
        self._memory: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._is_for_cuda = False

    def copy(self, found: Sequence[Any]) -> list[Array]:
        """Copy the tensors over those of the call before, and return when every copy is done."""
        sizes = [nbytes(tensors.describe("", tensor)) for tensor in found]
        *starts, total = [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]
        devices = list({tensor.device for tensor in found if getattr(tensor, "is_cuda", False)})
        if not total < self._memory.size <= 2 * total + mmap.PAGESIZE or bool(devices) != self._is_for_cuda:
            self._memory = np.empty(0, np.uint8)  # first, so that there are never two
            size = total + total // _SPARE + _ALIGNMENT
            self._memory = pinned(size, devices[0]) if devices else np.empty(size, np.uint8)
            self._is_for_cuda = bool(devices)
        try:
            return [tensors.describe("", self._place(*each)) for each in zip(found, starts, sizes, strict=True)]
        finally:
            for device in devices:
                tensors.synchronize(device)

    def _place(self, tensor: Any, start: int, size: int) -> Any:
        if not is_a(tensor, "torch", "Tensor"):
            values = np.ndarray(tuple(tensor.shape), numpy_dtype(tensors.dtype_of(tensor)), self._memory, start)
            values[...] = np.asarray(tensor)
            return values
        import torch

        place = torch.from_numpy(self._memory)[start : start + size].view(tensor.dtype).view(tensor.shape)
        return place.copy_(tensor.detach(), non_blocking=tensor.is_cuda)


def pinned(size: int, device: Any) -> NDArray[np.uint8]:
    """Return ordinary memory that is registered with CUDA until its last view is dropped.

    torch's own pinned memory is rounded up to a power of two, and never given back. The mapping is a shared one, which
    the fork of a DataLoader's worker does not copy.
    """
    import torch

    memory, pid = np.frombuffer(mmap.mmap(-1, size), np.uint8), os.getpid()
    runtime, address = torch.cuda.cudart(), memory.ctypes.data
    with torch.cuda.device(device):  # or it would make a context on the first GPU
        if error := int(runtime.cudaHostRegister(address, size, 1)):  # 1: for all devices
            log.warning("CUDA cannot pin %d MiB (error %d), so saves will copy more slowly", size >> 20, error)
            with suppress(RuntimeError):  # the next kernel reports that error again, and must not be the job's
                torch.ones(1, device=device)
            return memory

    def release() -> None:
        if os.getpid() == pid:
            with torch.cuda.device(device):
                runtime.cudaHostUnregister(address)

    weakref.finalize(memory, release).atexit = False
    return memory
