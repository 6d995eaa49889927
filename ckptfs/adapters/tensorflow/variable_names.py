"""A group and a readable name for each key of a TensorFlow checkpoint."""

import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ckptfs.adapters.containers.protobuf_wire import Message
from ckptfs.adapters.layout import MAX_NESTING, MODEL, OPTIMIZER, Tensor
from ckptfs.adapters.optimizers import TENSORFLOW_NAME
from ckptfs.adapters.tensorflow.index_file import STRING, VARIANT
from ckptfs.errors import FormatError

STATE = "state"  # counters, metrics and input pipelines: neither weights nor the optimizer's
EMA = "ema"
UNSORTED = "unsorted"
TABLE_COLUMNS = "-keys", "-values"

_ATTRIBUTES = "/.ATTRIBUTES/"
_COUNTERS = {"save_counter", "step", "global_step", "epoch"}
# An optimizer with no slot records is known by its attributes: those of Keras 3 and 2.11, and of earlier Keras.
_OPTIMIZER_ATTRIBUTES = ({"_variables", "_iterations"}, {"_variables", "_learning_rate"}, {"iter", "decay"})
# The edge from a Keras 3 optimizer to the weights that it trains.
_TRAINED = "_trainable_variables"
_BOOKKEEPING_EDGE = re.compile(r"_.*|layer(_with_weights)?-\d+|\w*variables")
_UNNAMED = re.compile(r"\bVariable(_\d+)?\b")
_SLOT_SUFFIX = re.compile(rf"{TENSORFLOW_NAME}|adam_[mv]|adafactor_v[rc]?")
_POWER = re.compile(r"beta[12]_power(_\d+)?")
# Recommenders Addons makes each slot a table of its own, named TABLE/OPTIMIZER/SLOT.
_SLOT_TABLE = re.compile(rf"(\.S|[/_]){TENSORFLOW_NAME}")

_Path = tuple[str, ...]


@dataclass(frozen=True)
class _Trackable:
    children: dict[str, int]
    owner: str | None  # how the keys of its values start
    variable: str  # the name that the variable had in its program
    slots: list[tuple[int, str, int]]  # a variable, a slot's name, and the node of that slot


def by_key(keys: Collection[str]) -> dict[str, tuple[str, str]]:
    """Groups and names for a checkpoint with no object graph, whose keys are the names of variables."""
    return _unique({key: (_group_by_name(key), _readable(key)) for key in keys})


def by_graph(tensors: Mapping[str, Tensor], graph: bytes) -> dict[str, tuple[str, str]]:
    """Groups and names by the object graph, since a weight's key may be a path through the optimizer."""
    nodes = _nodes(graph)
    places = _places(nodes)
    owners = {node.owner: index for index, node in enumerate(nodes) if index in places}
    opaque = {key for key, tensor in tensors.items() if _is_opaque(tensor)}
    holders = {key.rpartition(_ATTRIBUTES)[0] for key in tensors.keys() - opaque}
    places |= {index: (STATE, places[index][1]) for owner, index in owners.items() if owner not in holders}
    names = _names(nodes, places)

    def place(key: str) -> tuple[str, str]:
        owner, marked, attribute = key.rpartition(_ATTRIBUTES)
        if not marked or owner not in owners:
            return STATE if key in opaque else MODEL, _readable(key)
        suffix = "" if attribute == "VARIABLE_VALUE" else attribute.removeprefix("table-")
        is_slot = "tables_of_" in owner and _SLOT_TABLE.search(owner.rpartition("tables_of_")[2])
        group = STATE if key in opaque else OPTIMIZER if is_slot else places[owners[owner]][0]
        return group, _dotted([names[owners[owner]], suffix]) or _readable(key)

    return _unique({key: place(key) for key in tensors})


def is_slot_table(name: str) -> bool:
    return "_mht_" in name and bool(_SLOT_TABLE.search(name))


def _is_opaque(tensor: Tensor) -> bool:
    """Whether this is an object's own serialization, such as an iterator's position or a layer's configuration."""
    is_text = tensor.dtype == STRING and not tensor.shape and not tensor.name.endswith("/VARIABLE_VALUE")
    return is_text or tensor.dtype == VARIANT


def _group_by_name(key: str) -> str:
    parent, _, last = key.rpartition("/")
    if last == "ExponentialMovingAverage":
        return EMA
    if (parent and _SLOT_SUFFIX.fullmatch(last)) or _POWER.fullmatch(last) or is_slot_table(key):
        return OPTIMIZER
    return STATE if key in _COUNTERS else MODEL


def _nodes(graph: bytes) -> list[_Trackable]:
    nodes = []
    for record in Message(graph).messages(1):
        value = next(record.messages(2), None)
        children = {child.text(2): child.number(1) for child in record.messages(1)}
        slots = [(slot.number(1), slot.text(2), slot.number(3)) for slot in record.messages(3)]
        owner = value.text(3).rpartition(_ATTRIBUTES)[0] if value else None
        nodes.append(_Trackable(children, owner, value.text(2) if value else "", slots))
    targets = [index for node in nodes for index in node.children.values()]
    targets += [index for node in nodes for variable, _, slot in node.slots for index in (variable, slot)]
    if max(targets, default=0) >= len(nodes):
        raise FormatError("refers to an object that it lacks")
    return nodes


def _places(nodes: Sequence[_Trackable]) -> dict[int, tuple[str, _Path]]:
    """Each object's group and shortest path. Only what cannot be reached without an optimizer is the optimizer's."""
    optimizers = {
        index
        for index, node in enumerate(nodes)
        if node.slots or any(marks <= node.children.keys() for marks in _OPTIMIZER_ATTRIBUTES)
    }
    # A SavedModel's lists of all variables reach these too.
    lists = [nodes[index].children["_variables"] for index in optimizers if "_variables" in nodes[index].children]
    owned = {index for found in lists for index in nodes[found].children.values()}
    owned |= {slot for node in nodes for _, _, slot in node.slots}
    places: dict[int, tuple[str, _Path]] = {}
    outside: deque[tuple[int, _Path]] = deque([(0, ())])
    inside: deque[tuple[int, _Path]] = deque()
    trained: deque[tuple[int, _Path]] = deque()
    for queue in (outside, inside, trained):
        while queue:
            index, path = queue.popleft()
            if index in places or (queue is outside and index in owned):
                continue
            if queue is outside and index in optimizers:
                inside.append((index, path))
                continue
            if len(path) > MAX_NESTING:
                raise FormatError(f"is nested more than {MAX_NESTING} deep")
            is_state = "keras_api" in path[:-1] or (len(path) == 1 and path[0] in _COUNTERS)
            places[index] = OPTIMIZER if queue is inside else STATE if is_state else MODEL, path
            for edge, child in nodes[index].children.items():
                (trained if queue is inside and edge == _TRAINED else queue).append((child, (*path, edge)))
    for index in sorted(optimizers & places.keys()):
        for variable, name, slot in nodes[index].slots:
            if variable in places:
                places[slot] = OPTIMIZER, (*places[index][1], *places[variable][1], name)
    return places


def _names(nodes: Sequence[_Trackable], places: Mapping[int, tuple[str, _Path]]) -> dict[int, str]:
    """Names each object by its variable's scoped name if those are unique in its group, and otherwise by path."""
    groups: dict[str, dict[int, _Path]] = {}
    for index, (group, path) in places.items():
        if nodes[index].owner is not None:
            groups.setdefault(group, {})[index] = path
    names = {}
    for paths in groups.values():
        one_root = len({path[:1] for path in paths.values()}) == 1
        scoped = {}
        for index, path in paths.items():
            names[index] = _dotted(edge.lstrip("_") for edge in (path[1:] if one_root and len(path) > 1 else path))
            variable = nodes[index].variable
            if path and "/" in variable and not _UNNAMED.search(variable):
                needs_no_root = one_root or _BOOKKEEPING_EDGE.fullmatch(path[0]) or variable.startswith(f"{path[0]}/")
                scoped[index] = _dotted([variable] if needs_no_root else [path[0], variable])
        if len(set(scoped.values())) == len(scoped):
            names |= scoped
    return names


def _readable(key: str) -> str:
    return _dotted(key.rsplit("-", 1)) if key.endswith(TABLE_COLUMNS) else key.replace("/", ".")


def _dotted(words: Iterable[str]) -> str:
    return ".".join(filter(None, words)).replace("/", ".")


def _unique(places: dict[str, tuple[str, str]]) -> dict[str, tuple[str, str]]:
    """Makes the names unique: keys that would share one are named by the key itself."""
    while len(counts := Counter(places.values())) < len(places):
        places = {key: (place[0], key) if counts[place] > 1 else place for key, place in places.items()}
    return places
