"""Snapshots for serving: files that load with none of the training code."""

import pathlib
import tempfile
from collections.abc import Mapping
from typing import Any

from ckptfs.adapters.sources import FileSource
from ckptfs.api.frameworks import is_a
from ckptfs.errors import UsageError
from ckptfs.tree.saver import NewFile

DIRECTORY = "serving"


def check(model: Any, options: Mapping[str, Any]) -> None:
    if is_a(model, "keras", "Model") or is_a(model, "tensorflow", "Module"):
        return
    if not is_a(model, "torch", "nn.Module"):
        raise UsageError(
            f"only a torch module, a Keras model or a tf.Module can be exported, not {type(model).__name__}"
        )
    if "args" not in options:
        raise UsageError("torch.export needs example inputs: give args=(batch,) among the export's options")


def export(model: Any, options: Mapping[str, Any], scratch: str) -> dict[str, NewFile]:
    """The frameworks export only to a disk. The files are held open, and take their space until they are dropped."""
    check(model, options)
    with tempfile.TemporaryDirectory(dir=scratch) as directory:
        if is_a(model, "keras", "Model"):
            model.export(directory, **{"verbose": False, **options})
        elif is_a(model, "tensorflow", "Module"):
            import tensorflow

            tensorflow.saved_model.save(model, directory, **options)
        else:
            _export_torch(model, options, f"{directory}/model.pt2")
        paths = (path for path in pathlib.Path(directory).rglob("*") if path.is_file())
        return {path.relative_to(directory).as_posix(): NewFile(FileSource(path)) for path in paths}


def _export_torch(model: Any, options: Mapping[str, Any], path: str) -> None:
    import torch

    from ckptfs.api.torch_names import unwrapped

    module = unwrapped(model)
    modes = {each: each.training for each in module.modules()}
    try:
        torch.export.save(torch.export.export(module.eval(), **options), path)
    finally:
        for each, training in modes.items():
            each.training = training
