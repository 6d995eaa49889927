"""The weights of a step that hold NaN or infinity, by what was found as its files were saved."""

import bisect
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from ckptfs.adapters.dtypes import is_float
from ckptfs.adapters.layout import MODEL, Part, Tensor
from ckptfs.catalog.groups import Grouping, is_training_state, lasting_name
from ckptfs.store.log.entries import File, NotFinite

# What a trainer keeps about its run.
_RECORD = re.compile(
    r"(?i)(?<![a-z])(loss(es)?|metrics?|meters?|scores?|acc(uracy)?|fitness|history|logs|stats|results|grad_norm"
    r"|callbacks|loops|meta(data)?|hyper_parameters|hparams)(?![a-z])"
)


def weights_not_finite(files: Mapping[str, File], grouping: Callable[[], Grouping]) -> dict[str, frozenset[str]]:
    """Map GROUP/NAME of each such weight to "nan", "inf" or both. `grouping` is called only if a file has any."""
    runs: dict[str, list[NotFinite]] = defaultdict(list)
    for name, file in files.items():
        for run in file.content.not_finite:
            runs[name.removesuffix(".index") + run.suffix if run.suffix else name].append(run)
    if not runs:
        return {}
    found: dict[str, frozenset[str]] = defaultdict(frozenset)
    for group_name, group in grouping().groups.items():
        for tensor in group.tensors.values():
            kinds = {kind for part in tensor.parts for kind in _kinds(runs.get(part.file, ()), part)}
            is_slot = kinds and tensor.name != "rows" and f"{tensor.name}.live" in group.tensors  # of a Table
            if (
                kinds
                and is_float(tensor.dtype)
                and not is_slot
                and _is_weight(name := lasting_name(group_name, group), tensor)
            ):
                found[f"{name}/{tensor.name}"] |= kinds
    return dict(found)


def _kinds(runs: Sequence[NotFinite], part: Part) -> Sequence[str]:
    """What the run that contains `part` holds. Runs are in order, and of two that overlap neither has the other."""
    at = bisect.bisect_right(runs, part.offset, key=lambda run: run.offset) - 1
    inside = at >= 0 and part.length and part.offset + part.length <= runs[at].offset + runs[at].length
    return runs[at].kinds if inside else ()


def _is_weight(group: str, tensor: Tensor) -> bool:
    first, dot, _ = tensor.name.partition(".")
    if group == MODEL:
        # A flat file may have a loss beside its weights, but a layer may be called `loss` or `sampler` too.
        return not (is_training_state(first) and "optim" in first) and (bool(dot) or not _is_state(first))
    return math.prod(tensor.shape) > 1 and not any(map(_is_state, (*group.split("."), first)))


def _is_state(name: str) -> bool:
    return is_training_state(name) or (bool(_RECORD.search(name)) and "model" not in name)
