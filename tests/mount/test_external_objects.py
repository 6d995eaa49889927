import errno
import json
import os
import shutil
import subprocess

import numpy as np
import pytest

from tests import matorage_buckets as real
from tests.external_buckets import ExternalBucket
from tests.mounting import ckptfs
from tests.servers import REPOSITORY, wait_until
from tests.storing import checkpoint, floats

matorage_buckets = real.matorage_buckets


@pytest.fixture
def external(server, bucket):
    return ExternalBucket(server, bucket)


def files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def errno_of(action, *arguments):
    with pytest.raises(OSError) as raised:
        action(*arguments)
    return raised.value.errno


def mxnet(code):
    command = [REPOSITORY / ".venv-mxnet/bin/python", "-c", f"import mxnet as mx; {code}"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_a_public_bucket_loads_natively_and_shows_its_layers_with_no_write(external, mount, tmp_path, monkeypatch):
    import keras
    import tensorflow as tf
    import torch
    import transformers

    local = tmp_path / "local"
    for name in ("torch", "keras", "mxnet"):
        (local / name).mkdir(parents=True)
    weight = torch.randn(3, 4)
    torch.save({"model": {"w": weight}}, local / "torch/step-5.pt")
    (local / "torch/step-6.pt").write_bytes((local / "torch/step-5.pt").read_bytes()[:-100])
    net = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, name="dense")])
    net.save(local / "keras/epoch-2.keras")
    tf.train.Checkpoint(v=tf.Variable([1.0, 2.0])).save(str(local / "tf/ckpt"))
    gpt2 = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=50, n_positions=8))
    gpt2.save_pretrained(local / "hub", max_shard_size="2KB")
    mxnet(f"mx.nd.save('{local}/mxnet/net-0003.params', {{'w': mx.nd.arange(3)}})")
    external.upload(local)
    external.make_public()
    before = external.objects(ours=True)
    with monkeypatch.context() as anonymous:
        anonymous.delenv("AWS_ACCESS_KEY_ID")
        anonymous.delenv("AWS_SECRET_ACCESS_KEY")
        mounted = mount(expect=["no credentials were found"])
    runs, models = mounted.runs, mounted.models

    assert torch.load(runs / "torch/step-5.pt")["model"]["w"].equal(weight)
    assert np.array_equal(keras.saving.load_model(runs / "keras/epoch-2.keras").get_weights()[0], net.get_weights()[0])
    restored = tf.train.Checkpoint(v=tf.Variable([0.0, 0.0]))
    restored.restore(tf.train.latest_checkpoint(str(runs / "tf")).replace(str(local), str(runs))).assert_consumed()
    assert restored.v.numpy().tolist() == [1, 2]
    assert transformers.GPT2Model.from_pretrained(runs / "hub").wte.weight.equal(gpt2.wte.weight)
    assert mxnet(f"print(mx.nd.load('{runs}/mxnet/net-0003.params')['w'].asnumpy().tolist())") == "[0.0, 1.0, 2.0]\n"

    steps = {model: os.readlink(models / model / "latest") for model in os.listdir(models)}
    assert steps == {"torch": "5", "keras": "2", "tf": "1", "hub": "model", "mxnet": "3"}
    assert not mounted.index("torch/6")["complete"]
    expected = {"torch": weight, "keras": net.get_weights()[0], "tf": [1, 2], "mxnet": [0, 1, 2]}
    for model, value in {**expected, "hub": gpt2.wte.weight.detach()}.items():
        assert any(np.array_equal(np.load(layer), value) for layer in (models / model / "latest/layers").iterdir())
    assert mounted.latest("torch") == runs / "torch/step-5.pt"
    assert files(runs) == files(local)

    for write in (lambda: open(runs / "log", "a"), (runs / "new").touch, (runs / "torch/step-5.pt").unlink):  # noqa: SIM115
        assert errno_of(write) == errno.EIO
    assert "no credentials were found" in mounted.log
    assert external.objects(ours=True) == before


def test_changes_in_a_mount_hide_external_objects_and_leave_them_as_they_are(external, mount):
    names = ["edited", "log", "saved", "renamed-over", "mode", "moved", "tree/a/b", "tree/c", "both/plain", "last/one"]
    external.put({name: name.encode() for name in names} | {"marked/": b""})
    before, one = external.objects(), mount()
    runs = one.runs
    with open(runs / "edited", "r+b") as file:
        file.write(b"E")
    with open(runs / "log", "ab") as file:
        file.write(b" more")
    (runs / "saved").write_bytes(b"new")
    (runs / "both/own").write_bytes(b"own")
    (runs / "temporary").write_bytes(b"over")
    (runs / "temporary").rename(runs / "renamed-over")
    (runs / "mode").chmod(0o600)
    (runs / "tree").chmod(0o700)
    for source in ("moved", "both", "tree"):
        assert errno_of(os.rename, runs / source, runs / "elsewhere") == errno.EXDEV
    assert errno_of(os.link, runs / "moved", runs / "link") == errno.EXDEV
    assert errno_of(os.rmdir, runs / "last") == errno.ENOTEMPTY
    subprocess.run(["mv", runs / "moved", runs / "both"], check=True)
    shutil.rmtree(runs / "tree")
    (runs / "marked").rmdir()
    (runs / "last/one").unlink()
    (runs / "last").rename(runs / "emptied")
    one.flush()

    expected = {"edited": b"Edited", "log": b"log more", "saved": b"new", "renamed-over": b"over", "mode": b"mode"}
    expected |= {"both/plain": b"both/plain", "both/own": b"own", "both/moved": b"moved"}
    for machine in (one, mount()):
        assert sorted(os.listdir(machine.runs)) == ["both", "edited", "emptied", "log", "mode", "renamed-over", "saved"]
        assert files(machine.runs) == expected
        assert (machine.runs / "mode").stat().st_mode & 0o777 == 0o600
    for name in ("edited", "log", "saved", "renamed-over", "mode"):
        (runs / name).unlink()
    assert sorted(os.listdir(runs)) == ["both", "emptied"]
    assert external.objects() == before


def test_what_another_tool_does_shows_and_a_read_never_mixes_versions(external, mount):
    mounted = mount(expect=["was replaced or deleted while it was read"])
    external.put({"m/big": b"a" * (24 << 20), "m/gone": b"x"})
    wait_until((mounted.runs / "m/big").exists)
    with open(mounted.runs / "m/big", "rb", buffering=0) as reader:
        assert reader.read(1) == b"a"
        external.put({"m/big": b"b" * (24 << 20), "m/step-1.safetensors": checkpoint(w=floats(1))})
        external.delete("m/gone")
        assert errno_of(os.pread, reader.fileno(), 1, 23 << 20) == errno.EIO
    wait_until(lambda: sorted(os.listdir(mounted.runs / "m")) == ["big", "step-1.safetensors"])
    assert (mounted.runs / "m/big").read_bytes() == b"b" * (24 << 20)
    assert np.array_equal(np.load(mounted.models / "m/1/layers/w.npy"), floats(1))

    (mounted.runs / "m/big").unlink()
    external.put({"m/big": b"again"})
    wait_until((mounted.runs / "m/big").exists)


def test_runs_is_listed_by_directory_and_an_outage_leaves_cached_files_readable(external, mount, proxy):
    external.put({"a/file": b"data", "b/file": b"other"})
    mounted = mount("--deadline", "1s", endpoint=proxy.endpoint, expect=["cannot reach"])
    assert sorted(os.listdir(mounted.path)) == ["models", "runs"]
    assert (mounted.runs / "a/file").read_bytes() == b"data"
    listings = [it.path for it in proxy.requests if "list-type" in it.path and ".ckptfs" not in it.path]
    assert all("delimiter" in path and "%2Fb%2F" not in path for path in listings)
    proxy.go_down()
    wait_until(lambda: mounted.status()["errors"])
    assert files(mounted.runs / "a") == {"file": b"data"}
    assert errno_of(os.listdir, mounted.runs / "b") == errno.EIO


def test_an_edit_of_an_external_object_is_recovered_after_a_crash(external, mount, proxy):
    external.put({"file": b"plain"})
    mounted = mount("--write-back", endpoint=proxy.endpoint)
    proxy.fault = lambda request: "503" if request.kind == "PUT packs" else None
    with open(mounted.runs / "file", "r+b") as file:
        file.write(b"P")
    mounted.kill()
    proxy.recover()
    mounted.start().flush()
    assert files(mounted.runs) == {"file": b"Plain"}
    (mounted.runs / "file").unlink()
    assert os.listdir(mounted.runs) == [] and list(external.objects()) == ["file"]


def test_a_local_directory_works_alike_and_its_links_stay_links(mount, tmp_path):
    store = tmp_path / "checkpoints"
    (store / "m").mkdir(parents=True)
    (store / "empty").mkdir()
    (store / "m/step-1.safetensors").write_bytes(checkpoint(w=floats(1)))
    (tmp_path / "outside.safetensors").write_bytes(checkpoint(w=floats(2)))
    (store / "m/best.safetensors").symlink_to("step-1.safetensors")
    (store / "m/step-2.safetensors").symlink_to(tmp_path / "outside.safetensors")
    os.mkfifo(store / "pipe")
    mounted = mount(store=store, endpoint="")
    assert sorted(os.listdir(mounted.runs)) == sorted(set(os.listdir(store)) - {"pipe"}) == ["empty", "m"]
    assert np.array_equal(np.load(mounted.models / "m/best/layers/w.npy"), floats(1))
    assert os.readlink(mounted.runs / "m/step-2.safetensors") == str(tmp_path / "outside.safetensors")
    assert mounted.index("m/2")["tensors"] == []

    shutil.rmtree(mounted.runs / "m")
    mounted.flush()
    assert os.listdir(mounted.runs) == ["empty"] and len(os.listdir(store / "m")) == 3
    ckptfs("gc", store, "--delete-hidden")
    assert sorted(os.listdir(store)) == [".ckptfs", "empty", "pipe"] and (tmp_path / "outside.safetensors").exists()


@pytest.mark.xdist_group("matorage")
def test_matorage_buckets_show_as_models(matorage_buckets, mount):
    written, on_disk = matorage_buckets["model"], matorage_buckets["nas-1"]
    for each, store in ((written, f"s3://{written.bucket}"), (on_disk, on_disk.nas)):
        mounted = mount("--read-only", store=store)
        for step, tensors in each.steps.items():
            for name, live in tensors.items():
                assert np.array_equal(np.load(mounted.models / each.model / step / "layers" / f"{name}.npy"), live)
        save = mounted.latest(each.model)
        sources = {link.resolve(strict=True) for link in (mounted.models / each.model / "latest/source").iterdir()}
        assert sources == set(save.iterdir())
        listed = json.loads(ckptfs("ls", mounted.path, f"{each.model}/latest", "--json").stdout)
        assert {mounted.path / file["path"] for file in listed["files"]} == sources
