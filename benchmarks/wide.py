"""Work that ckptfs was not tuned to, through the three mounts. Run as: python -m benchmarks.wide

With --latency, a proxy adds that many milliseconds to each request, as a cloud bucket does.
"""

import argparse
import dataclasses
import functools
import multiprocessing
import os
import shutil
import subprocess
from contextlib import contextmanager

import numpy as np
import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download

from benchmarks import contenders, measuring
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

    loads = {"from_pretrained": load, "one layer by safe_open": one_layer}
    return "SmolLM2, 269 MB", lambda directory: model.save_pretrained(directory / "1"), loads


def torch_file(label, state):
    loads = {"torch.load": lambda directory: torch.load(directory / "step-1.pt")}
    return label, lambda directory: torch.save(state, directory / "step-1.pt"), loads


def resnet():
    path = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    return torch_file("ResNet-50, 103 MB", {name: t.clone() for name, t in safetensors.torch.load_file(path).items()})


def small():
    return torch_file("10 MB", {f"layer.{number}": 0.02 * torch.randn(50_000) for number in range(50)})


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
    for shown, name in [("layers", "layers"), ("one layer", f"layers/{layer}"), *zip(names, names, strict=True)]:
        with contenders.ckptfs(server, bucket) as machine, contenders.scratch() as target:
            with timings.of(f"{label}: cp -r {shown}", "ckptfs"):
                run("cp", "-r", machine.mount.models / "model/1" / name, target)
            shutil.rmtree(target)


CASES = {case.__name__: case for case in (pretrained, resnet, small, keras_weights, tensorflow, small_files)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--latency", type=float, default=0, metavar="MS")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--alone", action="store_true", help="no peers")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    timings, mounts = measuring.Timings(), contenders.CONTENDERS[: 1 if options.alone else 3]
    with measuring.server() as direct, delayed(direct, options.latency) as server:
        for case in options.only:
            label, save, loads = CASES[case]()
            for contender in mounts * options.repeat:
                bucket, name = direct.new_bucket(), contender.__name__
                with contender(server, bucket) as machine, timings.of(f"{label}: save, until stored", name):
                    save(machine.directory)
                    machine.wait_until_stored()
                for measure, load in loads.items():
                    with contender(server, bucket) as machine, timings.of(f"{label}: {measure}", name):
                        load(machine.directory)
                if contender is contenders.ckptfs and case == "pretrained":
                    derived(server, bucket, label, timings)
    timings.report()


if __name__ == "__main__":
    main()
