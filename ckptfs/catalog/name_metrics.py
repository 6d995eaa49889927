"""The metrics that a trainer puts into a checkpoint's name, as in `epoch=3-val_loss=0.32.ckpt`."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ckptfs.catalog import file_names

UNNAMED = "metric"  # for a number with no word before it, as in Keras' `{epoch:02d}-{val_loss:.2f}.keras`

_DECIMAL = r"-?(?:[0-9]{1,30}(?:\.[0-9]{1,30}(?:e[-+]?[0-9]{1,3})?|e[-+][0-9]{1,3})|nan|inf)(?![0-9A-Za-z]|\.[0-9])"
_ASSIGNED = re.compile(rf"([A-Za-z][\w.@]*?)=(?:({_DECIMAL})|-?[0-9]+)")
_COUNTER = re.compile(r"(?:(?<![0-9A-Za-z])|epoch|step|iter|ep)[0-9]+[-_]")
_TIME = re.compile(r"(?:19|20)[0-9]{2}(?:[-_T:]?[0-9]{2}){5}\.[0-9]+")
_WORDED = re.compile(rf"(?:([A-Za-z]+(?:_[A-Za-z]+|[0-9](?=[-_]))*)[-_]?)??({_DECIMAL})")
_NOT_METRICS = frozenset({"v", "version", "epoch", "step"})


def of_name(name: str) -> dict[str, float]:
    """Return the metrics in the name of a file or a directory. A whole number is a counter, and no metric."""
    text = name if re.search(r"\.[0-9]+e[0-9]+$", name) else file_names.stem(name)
    found = [(key, value) for key, value in _ASSIGNED.findall(text) if value]
    # Without an equals sign, only what follows a counter is taken: `llama-3.1` and `sd-1.5` are versions.
    if not found:
        text = _TIME.sub("", text)
        found = next(filter(None, (_listed(text[counter.end() :]) for counter in _COUNTER.finditer(text))), [])
    metrics: dict[str, float] = {}
    for key, value in found:
        if key.lower() not in _NOT_METRICS:
            metrics[key or (f"{UNNAMED}{len(metrics) + 1}" if UNNAMED in metrics else UNNAMED)] = float(value)
    return metrics


def _listed(text: str) -> list[tuple[str, str]]:
    """Split `0.32-acc0.9` into its numbers, each with the word before it."""
    found, at = [], 0
    while match := _WORDED.match(text, at):
        found.append((match[1] or "", match[2]))
        at = match.end() + 1
    return found


def added_to(metadata: Mapping[str, Any], names: Iterable[str]) -> Mapping[str, Any]:
    """Return a step's metadata with the metrics in its names. What its files record wins, since a name is rounded."""
    named = {key: value for name in names for key, value in of_name(name).items() if key not in metadata}
    recorded = metadata.get("metrics", {})
    return {**metadata, "metrics": {**recorded, **named, **recorded}} if named and type(recorded) is dict else metadata
