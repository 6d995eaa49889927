import os
import random
import subprocess
import sys

import numpy as np
import pytest

import ckptfs
from ckptfs.errors import NotFound, UsageError
from tests.api.inspecting import step_of
from tests.servers import REPOSITORY


def train(run, seed, epochs):
    import torch

    torch.manual_seed(0)
    data = torch.randn(32, 8)
    for seeding in (torch.manual_seed, random.seed, np.random.seed):
        seeding(seed)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.5), torch.nn.Linear(16, 1))
    optimizer, shuffler, noise = torch.optim.Adam(model.parameters()), torch.Generator(), np.random.default_rng(seed)
    loader = torch.utils.data.DataLoader(data, batch_size=8, shuffle=True, generator=shuffler.manual_seed(seed))
    rng = ckptfs.Generators(shuffler, noise=noise)
    with ckptfs.Checkpointer(run, every_steps=1, model=model, optimizer=optimizer, rng=rng) as checkpoints:
        for epoch in range(checkpoints.next_step, epochs):
            for batch in loader:
                optimizer.zero_grad()
                model(batch + random.gauss(0, 1) + np.random.randn() + noise.random()).square().mean().backward()
                optimizer.step()
            checkpoints.save(epoch)
    return [parameter.tolist() for parameter in model.parameters()]


def test_a_run_with_dropout_and_shuffling_resumes_bit_for_bit(machine):
    whole = train(machine("whole"), seed=1, epochs=6)
    assert train(machine(), seed=1, epochs=3) != whole
    assert train(machine(), seed=2, epochs=6) == whole
    assert set(step_of(machine(), 5).grouping.groups) == {"model", "optimizer"}


def test_each_kind_of_generator_goes_on_where_it_was(run, keras, tf):
    kinds = np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64
    ours = [random.Random(), np.random.RandomState(), *(np.random.Generator(kind()) for kind in kinds)]
    stream, seeds = tf.random.Generator.from_seed(1), keras.random.SeedGenerator(2)

    def draw():
        tensors = stream.normal([]), tf.random.get_global_generator().normal([])
        tensors += keras.random.normal((), seed=seeds), keras.random.normal(())
        return [*map(float, tensors), *(each.random() for each in (*ours, random, np.random))]

    rng = ckptfs.Generators(*ours, stream, seeds)
    tf.random.get_global_generator()
    keras.utils.set_random_seed(3)  # Keras now has no global generator, and will make one of Python's
    for step in (1, 2):
        run.save(step, rng=rng)
        expected = draw()
        run.load(step, rng=rng)
        assert draw() == expected
    tf.random.set_global_generator(None)
    keras.utils.set_random_seed(4)
    run.load(2, rng=rng)
    assert draw() == expected


def test_what_is_no_generator_or_was_not_saved_is_refused(run):
    with pytest.raises(UsageError, match="int is no random generator"):
        ckptfs.Generators(42)
    run.save(1, rng=ckptfs.Generators(), other={"a": 1})
    with pytest.raises(NotFound, match="generator shuffler"):
        run.load(rng=ckptfs.Generators(shuffler=random.Random()))
    with pytest.raises(UsageError, match="something else"):
        run.load(other=ckptfs.Generators())


def test_it_imports_no_framework():
    code = "import sys, ckptfs; g = ckptfs.Generators(); g.load_state_dict(g.state_dict()); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY, capture_output=True, text=True, check=True)
    assert {"torch", "tensorflow", "keras"}.isdisjoint(loaded.stdout.split())


@pytest.fixture
def new_cuda(monkeypatch):
    """Gives torch.cuda's own Python code two CPU generators for devices, as in a process that has not used them."""
    import torch

    def new_cuda(current=0):
        changes = {"_initialized": False, "_queued_calls": [], "_cudart": object(), "device_count": lambda: 2}
        changes |= {"_lazy_seed_tracker": type(torch.cuda._lazy_seed_tracker)(), "current_device": lambda: current}
        for name, value in {**changes, "default_generators": (torch.Generator(), torch.Generator())}.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch.cuda.random, "device_count", lambda: 2)
        for name in ("_cuda_init", "_cuda_getDeviceCount"):
            monkeypatch.setattr(torch._C, name, lambda: 2, raising=False)
        torch.manual_seed(0)

        def draw(device):
            torch.cuda.init()
            return torch.rand(3, generator=torch.cuda.default_generators[device]).tolist()

        return draw

    monkeypatch.setenv("CUDA_MODULE_LOADING", "LAZY")
    return new_cuda


def test_cuda_is_restored_at_its_first_use_and_not_initialised_before(run, new_cuda):
    import torch

    draw, rng = new_cuda(), ckptfs.Generators()
    assert rng.state_dict()["accelerators"] == {}
    assert not torch.cuda.is_initialized()
    draw(0), draw(0), draw(1)
    run.save(1, rng=rng)
    expected = draw(0), draw(1)
    for step in (1, 2):  # the second is saved while the state still waits
        draw, rng = new_cuda(), ckptfs.Generators()
        run.load(step, rng=rng)
        run.save(step + 1, rng=rng)
        assert not torch.cuda.is_initialized()
        assert (draw(0), draw(1)) == expected
    draw = new_cuda(current=1)
    draw(1)
    run.load(1, rng=ckptfs.Generators())
    assert (draw(1), draw(0)) == expected


RANKS = """
import datetime, os, random, sys, torch, torch.distributed as dist, ckptfs
home, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", f"file://{home}/group", datetime.timedelta(seconds=120), 2, rank)
random.seed(rank), torch.manual_seed(rank)
run, rng = ckptfs.open(f"{home}/store", "m"), ckptfs.Generators()
run.save(1, rng=rng, model=torch.nn.LayerNorm(2))
expected = random.random(), torch.rand(1).item()
run.load(1, rng=rng)
assert (random.random(), torch.rand(1).item()) == expected
dist.barrier()
os._exit(0)
"""


def test_each_rank_gets_its_own_and_another_world_size_none(run, tmp_path, caplog):
    options = {"cwd": REPOSITORY, "env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}}
    jobs = [subprocess.Popen([sys.executable, "-c", RANKS, tmp_path, rank], **options) for rank in "01"]
    assert [job.wait(180) for job in jobs] == [0, 0]
    before = random.getstate()
    run.load(1, rng=ckptfs.Generators())
    assert random.getstate() == before
    assert "rank 0 of 2 saved them" in caplog.text
