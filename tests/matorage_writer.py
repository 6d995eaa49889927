"""Saves models and optimizers with the real matorage. It runs in a process of its own: see matorage_buckets.py."""

import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

from matorage import ModelConfig, OptimizerConfig

endpoint, user, password, directory, *frameworks = sys.argv[1:]
ACCESS = {"endpoint": endpoint, "access_key": user, "secret_key": password, "region": "us-east-1"}
written = {}


def record(label, config, save, tensors):
    written.setdefault(label, (config.bucket_name, {}))[1][save] = {name: each.copy() for name, each in tensors.items()}


def with_torch():
    import torch
    from matorage.torch import ModelManager, OptimizerManager

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(100, 301))
    model[0].register_buffer("temp", torch.rand(1))  # `0.temp` reads as a temporary file's name
    for name, buffer in {
        "mask": torch.rand(5, 5) > 0.5,
        "bytes": torch.arange(7, dtype=torch.uint8),
        "positions": torch.arange(50_000).reshape(2, -1),
        "halves": torch.rand(3, 2).half(),
        "turns": torch.rand(4, dtype=torch.complex64),
        "model": torch.rand(2, dtype=torch.float64),
    }.items():
        model.register_buffer(name, buffer)
    optimizer = torch.optim.Adam(model.parameters())

    def train():
        model(torch.rand(2, 3, 7, 7)).sum().backward()
        optimizer.step()

    def save(label, saves, **options):
        config = ModelConfig(**{**ACCESS, "model_name": "net", **options})
        manager = ModelManager(config)
        for name, keywords in saves.items():
            train()
            manager.save(model, **keywords)
            record(label, config, name, {key: each.numpy() for key, each in model.state_dict().items()})

    steps = {"100": {"step": 100}, "200": {"step": 200, "epoch": 1}, "tag:best": {"tag": "best"}}
    save("model", steps, additional={"version": "1.0.1"})
    epochs = {f"epoch:{epoch},step:5": {"epoch": epoch, "step": 5} for epoch in (1, 2)}
    save("epochs", epochs, additional={"version": "1.0.2"})
    for library in ("zlib", "bzip2", "blosc", "lzo"):
        save(library, {"1": {"epoch": 1}}, model_name=library, compressor={"complevel": 5, "complib": library})
    for version in (1, 2):
        save(f"nas-{version}", {"7": {"step": 7}}, endpoint=f"{directory}/nas", additional={"v": version})

    class CountingAdam(torch.optim.Adam):
        """matorage cannot save a scalar tensor, and `step` was an int in the torch of its day."""

        def state_dict(self):
            saved = super().state_dict()
            return {**saved, "state": {key: {**it, "step": int(it["step"])} for key, it in saved["state"].items()}}

    optimizer = CountingAdam(model.parameters())
    config = OptimizerConfig(**ACCESS, optimizer_name="adam")
    for step in "12":
        train()
        OptimizerManager(config).save(optimizer)
        state = optimizer.state_dict()["state"]
        tensors = {
            f"state.{key}.{name}": (torch.tensor([each]) if name == "step" else each).numpy()
            for key, values in state.items()
            for name, each in values.items()
        }
        record("optimizer", config, step, tensors)


def with_tensorflow():
    import tensorflow as tf
    import tensorflow.python.keras as old_keras

    old_keras.__version__ = "2.6.0"  # matorage imports these two, which are gone, and uses them only to load
    sys.modules["tensorflow.python.keras.saving.hdf5_format"] = SimpleNamespace(preprocess_weights_for_loading=None)
    from matorage.model.tensorflow.v2.manager import ModelManager
    from matorage.optimizer.tensorflow.v2.manager import OptimizerManager
    from tensorflow.python.keras.layers import Dense  # matorage predates Keras 3
    from tensorflow.python.keras.optimizer_v2.adam import Adam

    layer, optimizer = Dense(3), Adam()
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(tf.ones((2, 4))))
    optimizer.apply_gradients(zip(tape.gradient(loss, layer.weights), layer.weights, strict=True))
    config = ModelConfig(**ACCESS, model_name="dense")
    ModelManager(config).save(layer, step=1)
    record("tensorflow", config, "1", {each.name: each.numpy() for each in layer.weights})
    config = OptimizerConfig(**ACCESS, optimizer_name="dense-adam")
    OptimizerManager(config).save(optimizer)
    record("tensorflow-optimizer", config, "1", {each.name: each.numpy() for each in optimizer.weights[1:]})


for framework in frameworks:
    {"torch": with_torch, "tensorflow": with_tensorflow}[framework]()
Path(directory, "written").write_bytes(pickle.dumps(written))
