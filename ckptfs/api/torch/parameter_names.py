"""The names of torch's parameters, and which state of a saved optimizer is whose."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ckptfs.api.state.load_plan import missing
from ckptfs.errors import UsageError

_COMPILED = "_orig_mod"  # what torch.compile calls the module inside, in state dicts too
WRAPPER_PREFIXES = ("module.", f"{_COMPILED}.")


def unwrapped(module: Any) -> Any:
    """The module inside DDP and torch.compile, so that its names do not depend on how it is run."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = dict(module.named_children()).get(_COMPILED)
    return module if compiled is None else unwrapped(compiled)


def bare(name: str) -> str:
    return name.replace(f"{_COMPILED}.", "")


def listed(groups: list[Any]) -> Iterator[Any]:
    return (parameter for group in groups for parameter in group["params"])


def holders(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The modules and loose tensors among `objects` and in their dicts and lists, by path."""
    found, seen, waiting = {}, {}, deque(objects.items())
    while waiting:
        path, value = waiting.popleft()
        if isinstance(value, torch.nn.Module) or (isinstance(value, torch.Tensor) and value.requires_grad):
            found[path] = value
        elif isinstance(value, Mapping | list | tuple | deque) and id(value) not in seen:
            seen[id(value)] = value
            entries = value.items() if isinstance(value, Mapping) else enumerate(value)
            waiting += ((f"{path}.{key}", each) for key, each in entries)
    return found


def namings(optimizer: Any, found: Mapping[str, Any]) -> list[list[str]]:
    """Each way to name all of its parameters: as in one module, or else by their paths among the `holders`."""
    ways, paths = [], dict[int, str]()
    for path, each in found.items():
        if isinstance(each, torch.nn.Module):
            ways.append(own := {id(parameter): bare(name) for name, parameter in unwrapped(each).named_parameters()})
            named = {key: f"{path}.{name}" for key, name in own.items()}
        else:
            named = {id(each): path}
        # The order of the keywords must not decide the name of what two modules share.
        paths |= {key: min(name, paths.get(key, name)) for key, name in named.items()}
    wanted = [id(parameter) for parameter in listed(optimizer.param_groups)]
    whole = ([way[key] for key in wanted] for way in (*ways, paths) if way.keys() >= set(wanted))
    return list(filter(_are_names, whole))


def match(optimizer: Any, groups: list[Any], path: str, found: Mapping[str, Any]) -> list[str]:
    """The key in the saved `groups` of each parameter: by name where both sides have names, or else by position."""
    keys = list(map(str, listed(groups)))
    names, saved_names = _common_names(optimizer, groups, found)
    if not names:
        ours, theirs = ([len(group["params"]) for group in each] for each in (optimizer.param_groups, groups))
        if ours != theirs:
            raise UsageError(f"{path!r} has groups of {ours} parameters here, and of {theirs} in the checkpoint")
        return keys
    places = {name: at for at, name in enumerate(saved_names)}
    if lacking := [f"{path}.state.{name}" for name in names if name not in places]:
        raise missing(lacking)
    check_groups(optimizer, groups, names, saved_names, path)
    if isinstance(optimizer, torch.optim.LBFGS) and names != saved_names:
        raise UsageError(f"{path!r} has one history for all parameters: give it those of the checkpoint, in that order")
    return [keys[places[name]] for name in names]


def check_groups(optimizer: Any, groups: list[Any], names: list[str], saved_names: list[str], path: str) -> None:
    """Refuses a parameter in another group than it was, since a scheduler's state goes by a group's position."""
    saved_numbers = dict(zip(saved_names, _group_numbers(groups), strict=True))
    for name, number in zip(names, _group_numbers(optimizer.param_groups), strict=True):
        if saved_numbers.get(name, number) != number:
            raise UsageError(
                f"{path!r} has {name!r} in parameter group {number} here, and in group {saved_numbers[name]} in the "
                "checkpoint: make the groups as they were, since settings and schedules go by a group's position"
            )


def _common_names(optimizer: Any, groups: list[Any], found: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The names of the parameters here and in the checkpoint, or none.

    A module's names and `param_names` may start at different depths, so they are paired only where they agree.
    """
    ways, keys = namings(optimizer, found), list(listed(groups))
    given, saved_given = _given_names(optimizer.param_groups), _given_names(groups)
    alike = [*((way, keys) for way in ways), (given, saved_given)]
    alike = [pair for pair in alike if all(map(_are_names, pair))]
    unlike = [*((way, saved_given) for way in ways), (given, keys)]
    fitting = [(ours, theirs) for ours, theirs in alike if set(ours) <= set(theirs)]
    fitting += [(ours, theirs) for ours, theirs in unlike if _are_names(ours) and Counter(ours) == Counter(theirs)]
    return next(iter(fitting + alike), ([], []))


def _given_names(groups: list[Any]) -> list[str]:
    """What an optimizer that was made from `named_parameters()` keeps."""
    if any(len(group.get("param_names", ())) != len(group["params"]) for group in groups):
        return []
    names = [bare(str(name)) for group in groups for name in group.get("param_names", ())]
    is_wrapped = all(name.startswith("module.") for name in names)
    return [name.removeprefix("module.") for name in names] if is_wrapped else names


def _are_names(keys: list[Any]) -> bool:
    return all(type(key) is str for key in keys) and len(set(keys)) == len(keys) > 0


def _group_numbers(groups: list[Any]) -> list[int]:
    return [number for number, group in enumerate(groups) for _ in group["params"]]
