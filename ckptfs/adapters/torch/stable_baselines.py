"""stable-baselines3: a zip of `data`, which is JSON, and a torch file for the policy and for each optimizer."""

import re
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ckptfs.adapters import metadata, optimizers
from ckptfs.adapters.containers import zip_reader
from ckptfs.adapters.layout import MODEL, OPTIMIZER, Adapter, Layout, Member, Part, Source, Span, Tensor
from ckptfs.adapters.torch import pt_file
from ckptfs.errors import FormatError, Truncated

FORMAT = "sb3"

_DATA, _POLICY, _VARIABLES = "data", "policy.pth", "pytorch_variables.pth"
_DATA_START = re.compile(rb'\{\s*"policy_class"')
_GROUPS = {"policy": MODEL, "policy.optimizer": OPTIMIZER}


def claims(source: Source) -> bool:
    with suppress(FormatError):
        first = zip_reader.first_name(source)
        if first == _DATA and _DATA_START.match(source.read(zip_reader.local_header(source, 0)[1], 40)):
            return True
        if first in (_DATA, _VARIABLES, _POLICY, "policy.optimizer.pth", "_stable_baselines3_version"):
            return any(entry.name == _POLICY for entry in zip_reader.members(source, _POLICY))
    return False


def inspect(source: Source) -> Layout:
    """SAC and its like have several optimizers, each of which is a group under its own name."""
    tensors: list[Tensor] = []
    spans: list[Span] = []
    values: dict[str, Any] = {}
    problems = []
    for entry in zip_reader.members(source):
        try:
            if entry.name == _DATA:
                values = _recorded(source, entry)
            elif entry.name.endswith(".pth"):
                inner = _torch_file(source, entry)
                tensors += inner.tensors
                spans += inner.spans
                problems += [f"in its {entry.name}, {inner.problem}"] if inner.problem else []
        except Truncated:  # the archive is finished, so no more will come
            problems.append(f"its {entry.name} is damaged")
        except FormatError as error:
            problems.append(f"its {entry.name} {error}")
    return Layout(FORMAT, tuple(tensors), tuple(spans), values, problem="; ".join(problems[:3]))


def _recorded(source: Source, entry: zip_reader.ZipEntry) -> dict[str, Any]:
    data = metadata.read_json(Member("", entry.size, Layout, lambda: zip_reader.open_member(source, entry)))
    if not isinstance(data, dict):
        raise FormatError("is not a JSON object")
    return metadata.with_counters({**metadata.scalars(data.items()), "step": data.get("num_timesteps")})


def _torch_file(source: Source, entry: zip_reader.ZipEntry) -> Layout:
    """The layout of a member, with its places in the whole file."""
    member, stem = zip_reader.open_member(source, entry), entry.name.removesuffix(".pth")
    if not pt_file.claims(member):
        raise FormatError("is no torch file")
    layout, group = pt_file.inspect(member), _GROUPS.get(stem, stem)

    def moved(tensor: Tensor) -> Tensor:
        is_own = tensor.group in ("", tensor.name, OPTIMIZER if optimizers.is_optimizer(stem) else MODEL)
        name = tensor.name if is_own else f"{tensor.group}.{tensor.name}"
        return replace(tensor, group=group, name=name, parts=tuple(map(moved_part, tensor.parts)))

    def moved_part(part: Part) -> Part:
        return zip_reader.part_of_member(entry, part)

    spans = layout.spans if entry.method == zip_reader.STORED else ()
    return replace(
        layout,
        tensors=tuple(map(moved, layout.tensors)),
        spans=tuple(replace(span, offset=entry.offset + span.offset, key=f"{group}/{span.key}") for span in spans),
    )


ADAPTER = Adapter(FORMAT, claims, inspect)
