"""python -m tests.store.frozen.writing: freezes the current store format, unless it is frozen already."""

import io
import json
import os
import subprocess
import tarfile
import tempfile
from pathlib import Path

import h5py
import keras
import numpy as np
import safetensors.torch
import tensorflow as tf
import torch
import torch.distributed.checkpoint as dcp

import ckptfs
from ckptfs.store import format_file
from ckptfs.store.collector import collect
from ckptfs.store.log import snapshots
from ckptfs.store.log.edits import Mark
from ckptfs.store.store import open_store
from ckptfs.store.verification import verify
from tests import mounting
from tests.adapters.tensorflow.test_sok import DUMP
from tests.servers import REPOSITORY, minio_server, use_test_credentials
from tests.store.frozen.describing import PREFIX, describe, plain_values, put_external_objects, table_columns

MXNET = """
import mxnet as mx
dense = mx.nd.array([[0, 1], [0, 0], [2, 0]])
sparse = {"arg:r": dense.tostype("row_sparse"), "aux:c": dense.tostype("csr")}
mx.nd.save("mxnet/net-0001.params", {"arg:w": dense, **sparse})
"""


def save_with_each_framework():
    for name in ("torch", "deltas", "numpy", "hdf5", "keras", "mxnet", "dump"):
        os.mkdir(name)
    torch.manual_seed(0)
    grid = torch.arange(2400.0).reshape(40, 60)
    odd = {"view": grid.T[1:], "tied": grid, "again": grid, "conj": torch.tensor([1 + 2j]).conj(), "64": grid.double()}
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "odd": odd, "epoch": 3}
    arrays = {"short": np.arange(3), "long": np.arange(9000) % 300}
    torch.save(state | {"arrays": arrays, "sparse": torch.eye(3).to_sparse()}, "torch/step-1.pt")
    torch.save(state, "torch/step-2.pt", _use_new_zipfile_serialization=False)
    dcp.save({"model": model.state_dict()}, checkpoint_id="torch/step-3")
    weights = torch.randint(4, (40_000,)).bfloat16()
    for step in (1, 2):
        weights[step::1000] += 1
        safetensors.torch.save_file({"w": weights}, f"deltas/step-{step}.safetensors")
    np.savez_compressed("numpy/step-1.npz", big=np.arange(9, dtype=">i4"), text=np.array(["a", "bc"]))
    np.save("numpy/step-2.npy", np.asfortranarray(grid.numpy()[:3]))
    with h5py.File("hdf5/step-1.h5", "w") as file:
        file.create_dataset("packed", data=grid.numpy(), chunks=(30, 40), compression="gzip", shuffle=True)
        file.create_dataset("filled", (4, 4), "i2", chunks=(2, 2), fillvalue=7)[0] = 1
    network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="head")], name="net")
    network.save("keras/step-1.keras")
    network.save_weights("keras/step-2.weights.h5")
    table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, 0.0, -1, -2, initial_num_buckets=8)
    table.insert(tf.constant([5, 9], tf.int64), [1.0, 2.0])
    tf.train.Checkpoint(w=tf.Variable([1.0, 2.0]), text=tf.Variable(["a", "bc"]), table=table).save("tf/ckpt")
    subprocess.run([REPOSITORY / ".venv-mxnet/bin/python", "-c", MXNET], check=True)
    for name, data in DUMP.items():
        Path(name).write_bytes(data)


def use_as_a_disk(mount):
    os.makedirs("disk/empty", 0o750)
    Path(os.fsdecode(b"disk/\xff caf\xc3\xa9")).write_bytes(b"a name that is no text")
    Path("disk/odd length").write_bytes(np.tile(np.arange(9.0, dtype="f4"), 4000).tobytes() + b"x")
    with open("disk/sparse", "wb") as file:
        file.seek(5 << 20)
        file.write(b"end")
    for line in (b"one\n" * 2000, b"two\n"):
        with open("disk/log", "ab") as file:
            file.write(line)
        mount.flush()
    os.symlink("log", "disk/link")
    os.link("torch/step-1.pt", "torch/last.pt")
    Path("torch/last.pt").write_bytes(Path("torch/step-1.pt").read_bytes()[:999])
    os.rename("disk", "moved")
    os.chmod("moved/log", 0o600)
    os.utime("moved/log", ns=(0, 10**18))
    os.unlink("moved/link")
    os.symlink("sparse", "moved/link")
    os.unlink("numpy/step-2.npy")
    np.save("numpy/step-2.npy", np.asfortranarray(np.eye(2, 3)))


def write(server, bucket, home):
    url = f"s3://{bucket}/{PREFIX}"
    put_external_objects(server.client, bucket)
    mount = mounting.Mount(url, server.endpoint, home).start()
    store = open_store(url, server.endpoint, cache_dir=home / "other")
    try:
        os.chdir(mount.runs)
        Path("collected").write_bytes(b"to be collected")
        os.unlink("collected")
        mount.flush()
        store.backend.put(f".ckptfs/packs/0-{'0' * 32}", [b"an orphan"])
        collect(store, 0)
        Path("healed").write_bytes(b"to be damaged, and saved again")
        store.log.refresh()
        (pack,) = store.log.index.pack_sizes()
        store.backend.put(f".ckptfs/packs/{pack}", [b"damaged"])
        verify(store)
        Path("healed").write_bytes(b"to be damaged, and saved again")
        os.unlink("old/hidden.bin")
        os.chmod("old/changed.bin", 0o400)
        os.unlink("old/left.bin")
        save_with_each_framework()
        mount.flush()
        store.commit(lambda state: [Mark(m.path, 0, m.file, "none") for m in state.marks.all() if b"left" in m.path])
        snapshots.write(store.backend, store.log.refresh(), store.log.index.image())
        use_as_a_disk(mount)
        os.chdir("/")
        mount.unmount()
    finally:
        mount.remove()
    mounting.ckptfs("pin", url, "deltas/2", "--endpoint-url", server.endpoint)
    run = ckptfs.open(url, "api", endpoint_url=server.endpoint, cache_dir=home / "api")
    for step in (1, 2):
        rows, slot = table_columns(step)
        run.save(step, values=plain_values(), users=ckptfs.Table(rows, m=slot), metadata={"loss": 0.5})
    return describe(open_store(url, server.endpoint, cache_dir=home / "cold"))


def main():
    use_test_credentials()
    target = Path(__file__).with_name(f"format-{format_file.VERSION}.tar.xz")
    with tarfile.open(target, "x:xz") as archive, tempfile.TemporaryDirectory() as home:
        with minio_server(Path(home, "server")) as server:
            bucket = server.new_bucket()
            files = {"expected.json": json.dumps(write(server, bucket, Path(home)), indent=1).encode()}
            for item in server.client.list_objects(bucket, f"{PREFIX}/.ckptfs/", recursive=True):
                data = server.client.get_object(bucket, item.object_name).read()
                files[item.object_name.removeprefix(f"{PREFIX}/")] = data
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    main()
