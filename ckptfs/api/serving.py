"""Snapshots for serving: files that load with none of the training code."""

from collections.abc import Mapping
from typing import Any

from ckptfs.api.scratch import files_written_by
from ckptfs.api.state.frameworks import is_a
from ckptfs.errors import UsageError
from ckptfs.store.store import Store
from ckptfs.writing.saver import NewFile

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


def export(model: Any, options: Mapping[str, Any], store: Store) -> dict[str, NewFile]:
    """The files of a snapshot. The frameworks export only to a disk."""
    check(model, options)

    def write(directory: str) -> None:
        if is_a(model, "keras", "Model"):
            model.export(directory, **{"verbose": False, **options})
        elif is_a(model, "tensorflow", "Module"):
            import tensorflow

            tensorflow.saved_model.save(model, directory, **options)
        else:
            _export_torch(model, options, f"{directory}/model.pt2")

    return {name: NewFile(source) for name, source in files_written_by(write, store).items()}


def _export_torch(model: Any, options: Mapping[str, Any], path: str) -> None:
    import torch

    from ckptfs.api.torch.parameter_names import unwrapped

    module = unwrapped(model)
    modes = {each: each.training for each in module.modules()}
    try:
        torch.export.save(torch.export.export(module.eval(), **options), path)
    finally:
        for each, training in modes.items():
            each.training = training
