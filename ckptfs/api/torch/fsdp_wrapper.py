"""The FullyShardedDataParallel wrapper. Its parameters are slices of flat buffers, which only it can give names.

Models from `fully_shard` need none of this.
"""

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ckptfs.errors import UsageError


def is_in(module: Any) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and any(isinstance(each, fsdp.FullyShardedDataParallel) for each in module.modules())


def model_of(optimizer: Any, objects: Mapping[str, Any]) -> Any:
    """The wrapped model that the optimizer trains, if it trains one."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    flat = next((it for it in parameters if getattr(it, "_fsdp_flattened", False) or hasattr(it, "_fqns")), None)
    if flat is None:
        return None
    for each in objects.values():
        if hasattr(each, "named_parameters") and any(parameter is flat for parameter in each.parameters()):
            return each
    raise UsageError("an optimizer of a FullyShardedDataParallel model is saved and loaded only with that model")


def names(model: Any, parameters: Iterator[Any]) -> list[str]:
    """As its state dicts have them. A flat buffer goes by the first parameter in it."""
    from torch.distributed.fsdp._common_utils import _get_param_to_fqns

    known = _get_param_to_fqns(model)
    return [known.get(parameter, [""])[0] for parameter in parameters]


@contextmanager
def sharded(module: Any) -> Iterator[Any]:
    """Makes the state dicts of a wrapped model hold this rank's shards. Gives the wrapper's class."""
    if not is_in(module):
        yield None
        return
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    with warnings.catch_warnings():
        # What replaces these calls takes an optimizer step if there is no state, and a save must change nothing.
        warnings.simplefilter("ignore", FutureWarning)
        with FullyShardedDataParallel.state_dict_type(module, StateDictType.SHARDED_STATE_DICT):
            yield FullyShardedDataParallel
