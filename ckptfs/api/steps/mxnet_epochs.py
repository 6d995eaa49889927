"""An MXNet symbol with its parameters, in the files of `mxnet.model.save_checkpoint`. MXNet is not needed."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptfs.adapters.layout import Array
from ckptfs.adapters.mxnet import params_file
from ckptfs.adapters.sources import BytesSource
from ckptfs.api.state import tensors
from ckptfs.api.state.tensor_fetch import TensorFetch
from ckptfs.api.steps import file_layout
from ckptfs.api.steps.saved_step import SavedStep
from ckptfs.errors import FormatError, NotFound, UsageError
from ckptfs.writing.saver import NewFile

_SYMBOL = "-symbol.json"


class Epoch(NamedTuple):
    symbol: str | None
    arg_params: dict[str, NDArray[Any]]
    aux_params: dict[str, NDArray[Any]]


def files(
    epoch: int, symbol: Any, args: Mapping[str, Any], auxes: Mapping[str, Any], metadata: Mapping[str, Any] | None
) -> dict[str, NewFile]:
    text = symbol.tojson() if hasattr(symbol, "tojson") else symbol
    try:
        json.loads(data := text.encode())["nodes"]
    except (AttributeError, TypeError, ValueError, KeyError):
        raise UsageError("symbol must be an MXNet symbol, or its JSON text") from None
    arrays = [_array(f"{kind}:{name}", it) for kind, own in (("arg", args), ("aux", auxes)) for name, it in own.items()]
    given = {"epoch": epoch, **file_layout.json_metadata(metadata)}
    return {
        f"model{_SYMBOL}": NewFile(BytesSource(data)),
        f"model-{epoch:04}.params": file_layout.described(
            params_file.render(arrays), file_layout.summary(epoch, given)
        ),
        file_layout.METADATA: file_layout.json_file(given),
    }


def read(saved: SavedStep, fetch: TensorFetch) -> Epoch:
    found = [checkpoint for checkpoint in saved.step.grouping.checkpoints if checkpoint.format == params_file.FORMAT]
    if len(found) != 1:
        raise NotFound(f"{saved.label} has {len(found)} files of MXNet parameters, not one")
    params: dict[str, dict[str, NDArray[Any]]] = {"arg:": {}, "aux:": {}}
    for name, stored in saved.file(found[0].path).items():
        kind = name[:4] if name[:4] in params else "arg:"
        params[kind][name.removeprefix(kind)] = fetch.array(stored)
    fetch.run()
    symbols = (saved.text(name).decode() for name in found[0].files if name.endswith(_SYMBOL))
    return Epoch(next(symbols, None), params["arg:"], params["aux:"])


def _array(name: str, value: Any) -> Array:
    try:
        return tensors.borrow(name, value.asnumpy() if hasattr(value, "asnumpy") else np.asarray(value))
    except FormatError as error:
        raise UsageError(f"cannot save {name!r}: {error}") from None
