"""Work that ckptfs was not tuned to, beside its peers. Run as: python -m benchmarks.wide

With --latency, a proxy adds that many milliseconds to each request, as a cloud bucket does.
"""

import argparse
import dataclasses
import functools
import multiprocessing
import os
import subprocess
from contextlib import contextmanager

import numpy as np
import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download

from benchmarks import api, contenders, measuring, sync
from tests.proxy import Proxy


@contextmanager
def delayed(server, milliseconds):
    proxy = Proxy(server.port)
    proxy.latency = milliseconds / 1000
    process = multiprocessing.get_context("fork").Process(target=proxy.serve_forever)
    process.start()
    try:
        yield dataclasses.replace(server, port=proxy.server_port) if milliseconds else server
    finally:
        process.kill()
        process.join()
        proxy.server_close()


def run(*command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def pretrained():
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")

    def load(directory):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(directory / "1")
        return [parameter.view(torch.int16).max() for parameter in loaded.parameters()]  # a mapping reads when touched

    def one_layer(directory):
        with safetensors.safe_open(directory / "1/model.safetensors", "pt") as file:
            file.get_tensor("model.layers.15.mlp.up_proj.weight").sum()

    def copy_file(directory):
        run("cp", directory / "1/model.safetensors", os.devnull)

    loads = {"from_pretrained": load, "one layer by safe_open": one_layer, "cp of the saved file": copy_file}
    return "SmolLM2, 269 MB", lambda directory: model.save_pretrained(directory / "1"), loads


def torch_file(label, state):
    loads = {"torch.load": lambda directory: torch.load(directory / "step-1.pt")}
    return label, lambda directory: torch.save(state, directory / "step-1.pt"), loads


def drifted():
    """Resuming on a new machine from a step that is stored as deltas."""
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    first = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    second = {name: (it.float() + 3e-4 * torch.randn(it.shape)).bfloat16() for name, it in first.items()}

    def save(directory):
        torch.save(first, directory / "step-1.pt")
        torch.save(second, directory / "step-2.pt")

    loads = {"torch.load of the second": lambda directory: torch.load(directory / "step-2.pt")}
    return "SmolLM2, two close steps", save, loads


def resnet_weights():
    path = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}


def resnet():
    return torch_file("ResNet-50, 103 MB", resnet_weights())


def small():
    return torch_file("10 MB", {f"layer.{number}": 0.02 * torch.randn(50_000) for number in range(50)})


def large():
    """Mapped from a local file, so that there is memory left to load it into."""
    with contenders.scratch() as home:
        torch.save({f"layer.{number}": 0.02 * torch.randn(25_000_000) for number in range(100)}, home / "state.pt")
        return torch_file("10 GB", torch.load(home / "state.pt", mmap=True))


@functools.cache
def keras_model():
    import keras

    return keras.applications.ResNet50(weights=None)


def keras_weights():
    model, name = keras_model(), "step-1.weights.h5"
    loads = {"load_weights": lambda directory: model.load_weights(directory / name)}
    return "Keras, 103 MB", lambda directory: model.save_weights(directory / name), loads


def tensorflow():
    import tensorflow as tf

    checkpoint = tf.train.Checkpoint(weights=[variable.value for variable in keras_model().weights])
    loads = {"read": lambda directory: checkpoint.read(f"{directory}/ckpt-1").assert_consumed()}
    return "TensorFlow, 103 MB", lambda directory: checkpoint.write(f"{directory}/ckpt-1"), loads


def small_files():
    rng = np.random.default_rng(0)
    files = {f"{number // 100}/{number}.bin": rng.bytes(4096) for number in range(1000)}

    def save(directory):
        for name, data in files.items():
            os.makedirs((directory / name).parent, exist_ok=True)
            (directory / name).write_bytes(data)

    def load(directory):
        assert all((directory / name).read_bytes() == data for name, data in files.items())

    return "1,000 files of 4 KiB", save, {"read": load, "ls -lR": lambda directory: run("ls", "-lR", directory)}


def derived(server, bucket, label, timings):
    """What only ckptfs has."""
    with contenders.ckptfs(server, bucket) as machine:
        names = [path.name for path in (machine.mount.models / "model/1").glob("model.*")]
        layer = sorted(os.listdir(machine.mount.models / "model/1/layers"))[100]
    copies = {"-r layers": "layers", "of one layer": f"layers/{layer}"} | {f"of {name}": name for name in names}
    for shown, name in copies.items():
        with contenders.ckptfs(server, bucket) as machine, contenders.scratch() as scratch:
            target = scratch if name == "layers" else os.devnull
            with timings.of(f"{label}: cp {shown}", "ckptfs"):
                run("cp", "-r", machine.mount.models / "model/1" / name, target)


def through_mounts(case, server, direct, options, timings):
    label, save, loads = case()
    mounts = contenders.CONTENDERS[: 1 if options.alone else 3]
    for contender in mounts * options.repeat:
        bucket, name = direct.new_bucket(), contender.__name__
        # rclone returns from `close` before the file is stored, which for many files is another race.
        is_lazy = case is small_files and contender is contenders.rclone
        with contender(server, bucket) as machine, timings.of(f"{label}: {LAZY if is_lazy else SAVE}", name):
            save(machine.directory)
            machine.wait_until_stored()
        for measure, load in loads.items():
            with contender(server, bucket) as machine, timings.of(f"{label}: {measure}", name):
                load(machine.directory)
        if contender is contenders.ckptfs and case is pretrained:
            derived(server, bucket, label, timings)
        if contender is contenders.ckptfs and case is small_files:
            with contenders.write_back(server, direct.new_bucket()) as machine, timings.of(f"{label}: {LAZY}", name):
                save(machine.directory)
                machine.wait_until_stored()
        direct.empty(bucket)


def without_mounts(server, options, timings):
    weights = resnet_weights()
    first, second = (
        {"model": {name: it.flip(0) if it.ndim else it for name, it in weights.items()}},
        {"model": weights},
    )
    for measure in (api.time_ckptfs, api.time_connector)[: 1 if options.alone else 2] * options.repeat:
        measure(server, server.new_bucket(), first, second, timings, "ResNet-50, Python API: ")
    sync.copy_series(server, "ResNet-50, sync --once", [weights], options.repeat, timings)


SAVE, LAZY = "save, until stored", "save with write-back, until stored"
CASES = {
    case.__name__: case for case in (pretrained, drifted, resnet, small, keras_weights, tensorflow, small_files, large)
}
UNMOUNTED = "unmounted"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--latency", type=float, default=0, metavar="MS")
    parser.add_argument("--repeat", type=int, default=3)
    usual = [*(name for name, case in CASES.items() if case is not large), UNMOUNTED]
    parser.add_argument("--only", nargs="+", choices=[*CASES, UNMOUNTED], default=usual)
    parser.add_argument("--alone", action="store_true", help="no peers")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    timings = measuring.Timings()
    with measuring.server() as direct, delayed(direct, options.latency) as server:
        for name in options.only:
            if name == UNMOUNTED:
                without_mounts(server, options, timings)
            else:
                through_mounts(CASES[name], server, direct, options, timings)
    timings.report()


if __name__ == "__main__":
    main()
