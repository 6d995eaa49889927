"""Real writers on a kernel mount over MinIO, seen from a second machine."""

import errno
import filecmp
import mmap
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

from tests.servers import wait_until

MIB = 1 << 20


def weights(seed, rows=1500):
    import torch

    generator = torch.Generator().manual_seed(seed)
    return {
        "embedding.weight": torch.randn(rows, 2048, generator=generator),
        "head.weight": torch.randn(300, 2048, generator=generator).bfloat16(),
        "head.bias": torch.randn(300, generator=generator),
    }


def same(left, right):
    return left.keys() == right.keys() and all(left[name].equal(right[name]) for name in left)


def test_a_torch_save_comes_back_byte_for_byte_and_as_layers_on_a_cold_mount(mount, tmp_path):
    import safetensors.torch
    import torch

    here, model = mount(), weights(0)
    state = {"model": model, "optimizer": {"state": {0: {"exp_avg": torch.rand(700, 700)}}, "param_groups": []}}
    (here.runs / "gpt2").mkdir()
    torch.save(state, here.runs / "gpt2/step-100.pt")
    torch.save(state, tmp_path / "step-100.pt")
    here.kill()
    there = mount()
    step = there.models / "gpt2/latest"
    assert os.readlink(step) == "100"
    listed = sorted(os.listdir(step / "layers"))
    assert listed == ["embedding.weight.npy", "head.bias.npy", "head.weight.safetensors"]
    assert np.array_equal(np.load(step / "layers/head.bias.npy"), model["head.bias"])
    assert there.status()["fetched_bytes"] < MIB / 10
    assert np.array_equal(np.load(step / "layers/head.weight.npy"), model["head.weight"].float())
    assert filecmp.cmp(step / "source/step-100.pt", tmp_path / "step-100.pt", shallow=False)
    assert same(torch.load(step / "model.pt"), model)
    assert same(safetensors.torch.load_file(step / "model.safetensors"), model)
    assert there.index("gpt2/100")["complete"]
    assert there.latest("gpt2") == there.runs / "gpt2/step-100.pt"


def test_the_same_weights_are_stored_once_whatever_their_name_or_format(mount, server, bucket):
    import safetensors.torch
    import torch

    here, there, model = mount(), mount(), weights(0)
    torch.save(model, here.runs / "a.pt")
    first = server.stored_bytes(bucket)
    assert first < 0.86 * os.path.getsize(here.runs / "a.pt")
    torch.save({"state_dict": model}, here.runs / "another name.pt")
    safetensors.torch.save_file(model, there.runs / "a.safetensors")
    assert server.stored_bytes(bucket) < 1.01 * first


def test_a_later_step_is_stored_as_a_small_delta_and_reads_back_cold(mount, server, bucket):
    import torch

    here, first = mount(), {"w": (0.02 * weights(0)["embedding.weight"]).bfloat16()}
    (here.runs / "m").mkdir()
    torch.save(first, here.runs / "m/step-1.pt")
    for step in (2, 3):
        before = server.stored_bytes(bucket)
        later = {"w": (first["w"].float() + 2e-5 * step * torch.randn(first["w"].shape)).bfloat16()}
        torch.save(later, here.runs / f"m/step-{step}.pt")
        assert server.stored_bytes(bucket) - before < 0.25 * later["w"].nbytes
    there = mount()
    assert same(torch.load(there.runs / "m/step-3.pt"), later)
    assert there.status()["fetched_bytes"] < later["w"].nbytes


@pytest.mark.parametrize("writer", ["safetensors", "tensorflow"])
def test_saves_through_temporary_names_are_deltas_also_after_a_remount(mount, tmp_path, writer):
    def write(numbers, directory, step):
        if writer == "tensorflow":
            import tensorflow as tf

            tf.train.Checkpoint(w=tf.Variable(numbers)).write(f"{directory}/ckpt-{step}")
        else:
            from safetensors.numpy import save_file

            save_file({"w": numbers}, directory / f"step-{step}.safetensors")

    rng, sent = np.random.default_rng(0), []
    first = {name: rng.integers(0, 1 << 11, 2_600_000, np.int16) for name in "ab"}
    for steps in ((1, 2), (3,)):
        here = mount(home=tmp_path / "home")
        for step in steps:
            for name, numbers in first.items():
                (here.runs / "team" / name).mkdir(parents=True, exist_ok=True)
                before = here.status()["sent_bytes"]
                write(numbers + rng.integers(0, 3, numbers.shape, np.int16), here.runs / "team" / name, step)
                sent.append(here.status()["sent_bytes"] - before > numbers.nbytes / 3)
        here.unmount()
    assert sent == [True, True, False, False, False, False]


def test_a_store_and_a_mountpoint_may_have_any_name(mount, tmp_path):
    here = mount(store=tmp_path / "modèles, 模型\\", home=tmp_path / "é, ü")
    (here.runs / "a").write_bytes(b"a")
    assert (here.runs / "a").read_bytes() == b"a"


def test_safetensors_saved_twice_leaves_no_temporary_file_anywhere(mount):
    import safetensors.torch

    here, there = mount(), mount()
    for seed in (0, 1):
        safetensors.torch.save_file(weights(seed), here.runs / "model.safetensors")
        assert os.listdir(here.runs) == os.listdir(there.runs) == ["model.safetensors"]
        assert same(safetensors.torch.load_file(there.runs / "model.safetensors"), weights(seed))


@pytest.mark.parametrize("where", ["here", "elsewhere"])
@pytest.mark.parametrize("how", ["save", "copy over", "delete"])
def test_loaded_tensors_keep_their_values_when_the_file_changes(mount, tmp_path, where, how):
    import safetensors.torch

    writer = mount()
    safetensors.torch.save_file(weights(0), writer.runs / "m.safetensors")
    reader = mount()
    changer = reader if where == "here" else writer
    kept = safetensors.torch.load_file(reader.runs / "m.safetensors")
    assert kept["embedding.weight"][:700].equal(weights(0)["embedding.weight"][:700])  # half is in the page cache
    if how == "delete":
        os.unlink(changer.runs / "m.safetensors")
        changer.flush()
        with pytest.raises(FileNotFoundError):
            open(reader.runs / "m.safetensors")  # noqa: SIM115
    else:
        safetensors.torch.save_file(weights(1), (changer.runs if how == "save" else tmp_path) / "m.safetensors")
        if how == "copy over":
            shutil.copyfile(tmp_path / "m.safetensors", changer.runs / "m.safetensors")
        assert same(safetensors.torch.load_file(reader.runs / "m.safetensors"), weights(1))
    assert same(kept, weights(0))


def test_a_checkpoint_loaded_by_mmap_can_be_saved_over_itself(mount):
    import torch

    path = mount().runs / "last.pt"
    torch.save(weights(0), path)
    torch.save({**torch.load(path, mmap=True), "new": torch.ones(1)}, path)
    assert same(torch.load(path), {**weights(0), "new": torch.ones(1)})


def test_a_sharded_pretrained_model_loads_on_a_cold_mount(mount):
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=128, n_head=2, vocab_size=9000))
    model.save_pretrained(mount().runs / "hub", max_shard_size="1MB")
    there = mount()
    assert len(list((there.runs / "hub").glob("model-*.safetensors"))) > 2
    assert same(transformers.AutoModelForCausalLM.from_pretrained(there.latest("hub")).state_dict(), model.state_dict())


def test_a_directory_is_renamed_in_one_commit_and_listed_wholly_old_or_new(mount):
    here, there = mount("--write-back"), mount()
    names = [f"{number:04}" for number in range(1000)]
    (here.runs / "old").mkdir()
    for name in names:
        (here.runs / "old" / name).write_text(name)
    here.flush()
    commit = here.status()["commit"]
    with os.scandir(there.runs / "old") as listing:
        seen = [next(listing).name]
        os.rename(here.runs / "old", here.runs / "new")
        here.flush()
        assert os.listdir(there.runs) == ["new"]
        seen += [entry.name for entry in listing]
    assert here.status()["commit"] == commit + 1
    assert sorted(seen) == sorted(os.listdir(there.runs / "new")) == names
    assert (there.runs / "new/0999").read_text() == "0999"


def test_a_directory_that_is_held_open_is_listed_anew_each_time(mount):
    here, there = mount(), mount()
    held = os.open(here.runs, os.O_RDONLY)
    try:
        (here.runs / "a").write_bytes(b"a")
        assert os.listdir(held) == ["a"]
        (there.runs / "b").write_bytes(b"b")
        assert os.listdir(held) == ["a", "b"]
    finally:
        os.close(held)


def test_a_hard_link_keeps_its_bytes_when_the_original_is_replaced(mount):
    import torch

    here = mount()
    torch.save(weights(0), here.runs / "last.pt")
    sent = here.status()["sent_bytes"]
    os.link(here.runs / "last.pt", here.runs / "best.pt")
    assert here.status()["sent_bytes"] == sent
    torch.save(weights(1), here.runs / "last.pt")
    for runs in (here.runs, mount().runs):
        assert same(torch.load(runs / "best.pt"), weights(0))
        assert same(torch.load(runs / "last.pt"), weights(1))


def test_modes_and_times_hold_through_move_copy2_and_rsync(mount, tmp_path):
    here, source = mount(), tmp_path / "source"
    (source / "deep").mkdir(parents=True)
    for name, mode in (("a", 0o600), ("b", 0o755), ("deep/c", 0o444)):
        (source / name).write_text(name)
        os.chmod(source / name, mode)
        os.utime(source / name, ns=(1, 1_234_567_890_123_456_789))
    os.symlink("a", source / "link")
    subprocess.run(["rsync", "-a", f"{source}/", here.runs / "synced"], check=True)
    here.flush()
    there = mount()
    for runs in (here.runs, there.runs):
        assert subprocess.check_output(["rsync", "-ai", f"{source}/", runs / "synced"]) == b""
    shutil.copy2(source / "a", here.runs / "copied")
    shutil.move(source / "b", here.runs / "moved")
    here.flush()
    os.listdir(there.runs)  # a stat alone may lag
    found = [os.stat(there.runs / name) for name in ("copied", "moved")]
    assert [(s.st_mode & 0o777, s.st_mtime_ns) for s in found] == [
        (m, 1_234_567_890_123_456_789) for m in (0o600, 0o755)
    ]


@pytest.mark.parametrize("before", [None, b"the version before"])
def test_a_child_that_exits_mid_save_shows_no_part_of_it_elsewhere(mount, tmp_path, before):
    import torch

    here, there = mount(), mount()
    torch.save(weights(0), tmp_path / "m.pt")
    data = (tmp_path / "m.pt").read_bytes()
    if before:
        (here.runs / "m.pt").write_bytes(before)
    with open(here.runs / "m.pt", "wb", buffering=0) as file:
        for start, end in ((0, 0), (0, 30), (30, 9 * MIB), (9 * MIB, len(data) - 1)):
            file.write(data[start:end])
            subprocess.run([sys.executable, "-c", ""], pass_fds=[file.fileno()], check=True)
            assert [path.read_bytes() for path in there.runs.iterdir()] == ([before] if before else [])
        file.write(data[-1:])
    assert (there.runs / "m.pt").read_bytes() == data


def test_a_presized_safetensors_file_is_not_shown_before_its_tensors_are_written(mount):
    import safetensors.torch

    here, there, data = mount(), mount(), safetensors.torch.save(weights(0))
    with open(here.runs / "m.safetensors", "wb", buffering=0) as file:
        file.truncate(len(data))
        file.write(data[: 5 * MIB])
        os.close(os.dup(file.fileno()))
        assert os.listdir(there.runs) == []
    wait_until(lambda: os.listdir(there.runs))
    assert not there.index("_/m")["complete"]


def test_tensorboard_appends_reach_another_mount_in_few_commits_while_training_saves(mount, server, bucket):
    import torch
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    from tensorboard.compat.tensorflow_stub.io.gfile import GFile
    from tensorboard.summary.writer.record_writer import RecordWriter

    here, there = mount(), mount()
    saver = threading.Thread(target=lambda: [torch.save(weights(0, 50), here.runs / "m.pt") for _ in range(3)])
    saver.start()
    records = [os.urandom(100) for _ in range(10_000)]
    writer = RecordWriter(GFile(str(here.runs / "events"), "wb"))  # opens, appends and closes for each record
    for record in records:
        writer.write(record)
    writer.close()
    saver.join()
    size = os.path.getsize(here.runs / "events")
    wait_until(lambda: os.path.getsize(there.runs / "events") == size)
    assert list(RawEventFileLoader(str(there.runs / "events")).Load()) == records
    assert there.status()["commit"] < 200
    assert server.stored_bytes(bucket) < 5 * size + os.path.getsize(here.runs / "m.pt")


def test_a_checkpoint_that_is_appended_is_stored_by_each_close_and_never_before(mount):
    """As SOK writes a table: a header, then rounds of rows, each through a new descriptor, from any machine."""
    machines, rows = [mount(), mount()], np.arange(2000, dtype=np.float32).tobytes()
    written = b"table".ljust(256) + (1).to_bytes(4, "big") + b" " * 32 + (5).to_bytes(4, "big")
    with open(machines[0].runs / "table-weight", "ab") as file:
        file.write(written)
    wait_until(lambda: os.listdir(machines[1].runs))  # a header alone is unfinished, so no close waits for it
    for here, there in (machines, machines[::-1], machines):
        with open(here.runs / "table-weight", "ab", buffering=0) as file:
            file.write(rows)
            here.flush()
            assert (there.runs / "table-weight").read_bytes() == written
        written += rows
        assert (there.runs / "table-weight").read_bytes() == written


def test_a_shared_mapping_is_stored_by_msync_and_in_the_background_without_it(mount):
    here, there = mount(), mount()
    (here.runs / "table").write_bytes(bytes(MIB))
    with open(here.runs / "table", "r+b") as file:
        mapped = mmap.mmap(file.fileno(), 0)
    mapped[10:15] = b"first"
    mapped.flush()
    assert (there.runs / "table").read_bytes()[10:15] == b"first"
    mapped[-6:] = b"second"
    mapped.close()
    wait_until(lambda: (there.runs / "table").read_bytes().endswith(b"second"))


def test_a_small_change_to_a_large_file_moves_only_its_chunk(mount):
    data = bytearray(os.urandom(30 * MIB))
    (mount().runs / "big").write_bytes(data)
    there = mount()
    with open(there.runs / "big", "r+b") as file:
        file.seek(17 * MIB)
        file.write(b"changed")
    data[17 * MIB : 17 * MIB + 7] = b"changed"
    assert there.status()["sent_bytes"] < 5 * MIB
    assert there.status()["fetched_bytes"] < 20 * MIB
    assert (mount().runs / "big").read_bytes() == data


def test_bytes_that_are_overwritten_after_their_early_upload_are_sent_again(mount):
    here, data = mount(), bytearray(os.urandom(30 * MIB))
    with open(here.runs / "big", "wb", buffering=0) as file:
        file.write(data)
        wait_until(lambda: here.status()["sent_bytes"])
        file.seek(3)
        file.write(b"patched")
    data[3:10] = b"patched"
    assert (mount().runs / "big").read_bytes() == data


def test_a_reader_follows_a_file_while_it_is_written(mount):
    path = mount().runs / "growing"
    with open(path, "wb", buffering=0) as writer, open(path, "rb", buffering=0) as reader:
        for line in (b"one", b"two", os.urandom(5000), b"four"):
            writer.write(line)
            assert reader.read() == line
        writer.seek(0)
        writer.write(b"ONE")
        assert os.pread(reader.fileno(), 6, 0) == b"ONEtwo"


def test_a_file_that_does_not_parse_is_stored_whole_and_its_index_says_why(mount):
    import safetensors.torch

    here, data = mount(), safetensors.torch.save(weights(0, 5)).replace(b'"F32"', b'"X32"')
    (here.runs / "m").mkdir()
    (here.runs / "m/step-1.safetensors").write_bytes(data)
    there = mount()
    assert (there.runs / "m/step-1.safetensors").read_bytes() == data
    assert "X32" in (there.models / "m/1/index.json").read_text()
    assert sorted(os.listdir(there.models / "m/1")) == ["index.json", "source"]


def test_only_runs_can_be_written(mount):
    here = mount()
    np.save(here.runs / "w.npy", np.arange(3))
    index = here.models / "_/w/index.json"
    attempts = [
        lambda: (here.path / "file").write_text(""),
        lambda: (here.models / "m").mkdir(),
        lambda: index.write_text(""),
        lambda: index.unlink(),
        lambda: index.chmod(0o600),
        lambda: os.rename(here.runs / "w.npy", here.models / "w.npy"),
        lambda: os.rename(here.runs, here.path / "walks"),
        lambda: (mount("--read-only").runs / "file").write_text(""),
    ]
    for attempt in attempts:
        with pytest.raises(OSError) as raised:
            attempt()
        assert raised.value.errno == errno.EROFS


def test_a_directory_that_one_rank_makes_is_there_for_ranks_elsewhere(mount):
    here, there = mount(), mount()
    for step in range(5):
        (here.runs / f"step-{step}").mkdir()
        (there.runs / f"step-{step}/rank1").write_bytes(b"shard")
        assert os.listdir(here.runs / f"step-{step}") == ["rank1"]


def test_a_conflict_copy_is_never_the_step(mount):
    here = mount()
    np.save(here.runs / "step-1.npy", np.arange(3))
    np.save(here.runs / "step-1.conflict-0123456789ab.npy", np.arange(4))
    assert here.latest("_") == here.runs / "step-1.npy"
    assert os.listdir(here.models / "_/1/source") == ["step-1.npy"]
