import contextlib
import gc
from unittest import mock

import numpy as np

from ckptfs.api.state import buffers


def test_one_buffer_of_about_the_states_size_serves_every_save():
    import torch

    found = [torch.rand(1025, 129).bfloat16().T, np.arange(70_001), torch.tensor(True), torch.empty(0, 3), np.str_("é")]
    expected = [
        found[0].contiguous().view(torch.uint8).numpy().tobytes(),
        found[1].tobytes(),
        b"\1",
        b"",
        b"\xe9\0\0\0",
    ]
    buffer = buffers.Buffer()
    buffer.copy([torch.zeros(200_000), np.zeros(3000)])
    memory, arrays = buffer._memory, buffer.copy(found)
    found[0] += 1
    found[1] += 1
    assert [array.open().read(0, 1 << 30) for array in arrays] == expected
    assert buffer._memory is memory and memory.size < 1.05 * sum(map(len, expected))


def test_pinned_memory_is_registered_at_its_own_size_until_its_last_view_is_gone():
    import torch

    runtime, size = mock.Mock(**{"cudaHostRegister.return_value": 0}), (1 << 20) + 64
    with mock.patch.multiple(torch.cuda, cudart=lambda: runtime, device=contextlib.nullcontext):
        memory = buffers.pinned(size, "cuda:1")
        address, views = memory.ctypes.data, [torch.from_numpy(memory)[64:], np.ndarray(3, "f4", memory, 64)]
        runtime.cudaHostRegister.assert_called_once_with(address, size, 1)
        del memory
        while views:
            gc.collect()
            runtime.cudaHostUnregister.assert_not_called()
            views.pop(0)
        runtime.cudaHostUnregister.assert_called_once_with(address)
