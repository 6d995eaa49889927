"""What the files of DeepSpeed and Megatron record of the ranks that saved them."""

from typing import Any

from ckptfs.adapters.containers.unpickle import as_dict, attributes

# Keys of a file's metadata.
MODEL_RANKS = "model_parallel_ranks"  # how many ranks save a part of the weights: tensor times pipeline parallel
ZERO_RANKS = "zero_ranks"  # over how many ranks ZeRO splits each part's optimizer; 0 without ZeRO


def rank_counts(state: dict[Any, Any]) -> dict[str, int]:
    """Those of the counts that a saved state gives."""
    found = _of_deepspeed(state) if "ds_version" in state else _of_megatron(attributes(state.get("args")))
    return {key: count for key, count in found.items() if type(count) is int and 0 <= count < 1 << 32}


def _of_deepspeed(state: dict[Any, Any]) -> dict[str, Any]:
    if "module" in state:
        is_split = state.get("param_shapes") is not None
        return {MODEL_RANKS: state.get("mp_world_size"), ZERO_RANKS: state.get("dp_world_size") if is_split else 0}
    counts = (as_dict(state.get("optimizer_state_dict")) or {}).get("partition_count")
    # One for each parameter group. Experts are split over fewer ranks than the other weights.
    return {ZERO_RANKS: max((n for n in counts if type(n) is int), default=None) if type(counts) is list else counts}


def _of_megatron(args: dict[Any, Any]) -> dict[str, Any]:
    tensor, pipeline = args.get("tensor_model_parallel_size"), args.get("pipeline_model_parallel_size")
    has_split_experts = args.get("expert_model_parallel_size") not in (None, 1)  # their files depend on the version
    return {MODEL_RANKS: tensor * pipeline} if type(tensor) is type(pipeline) is int and not has_split_experts else {}
