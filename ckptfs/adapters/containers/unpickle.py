"""Reads a pickle as data. Nothing is imported or called: what the pickle would build is left as an inert Record."""

import codecs
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ckptfs.adapters.layout import MAX_HEADER_BYTES, MAX_RANK, MAX_TENSORS, Stream
from ckptfs.adapters.limits import too_many_tensors
from ckptfs.errors import FormatError, Truncated

# A tensor takes about 30 operations. Without this, a pickle of the greatest size could build 256 million objects.
MAX_OPERATIONS = 50 * MAX_TENSORS
# Those that make no tensor. Refusing at the limit above would take half a minute and gigabytes.
MAX_OTHER_OPERATIONS = 4_000_000
MAX_TEXT_BYTES = 32 << 20
_TENSOR_OPERATIONS = 80  # what a tensor, an array or one of torch's objects may take without counting as others
_NUMBERS_AN_OPERATION = 6  # in a long list, they take little time and memory
_NUMBER_BATCH = re.compile(rb"(?:J....|M..|G.{8}|K.){1000}e", re.DOTALL)  # picklers append 1,000 at a time
_SHORT = 256  # longer byte strings are left in the file
_MARGIN = 272  # the longest operation whose length fits one byte, rounded up
_LARGEST_READ = 64 << 10
_RECENT = 6  # the entries of the memo that a tensor's arguments take
_MAX_MEMO_GAPS = 1 << 20  # picklers number the memo's entries in order
_LARGE_PICKLE = 4 << 20
_DROPPED = object()  # in the memo: an entry that was let go, or never made


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function, by its dotted name."""

    name: str


@dataclass(eq=False, repr=False, slots=True)
class Record:
    """The object that calling `maker` with `args` would give, and what the pickle then puts into it."""

    maker: Any
    args: tuple[Any, ...]
    state: Any = None
    contents: Any = None  # a dict or a list, for an object that is filled as one

    @property
    def kind(self) -> str:
        return self.maker.name if type(self.maker) is Global else ""


@dataclass(frozen=True, slots=True)
class LongBytes:
    """A long byte string in the file. Protocols below 3 store each byte as a character of UTF-8 text."""

    offset: int
    length: int
    as_text: bool = False


@dataclass
class Budget:
    """The operations that made no tensor, for the pickles of one file to count together."""

    spent: int = 0


@dataclass
class Pickle:
    value: Any = None
    end: int = 0
    operations: int = 0
    globals: dict[str, Global] = field(default_factory=dict)


# The makers of records for a persistent id, and for a dict key that is not safe to hash. Each has one argument.
PERSISTENT, KEY = Global("<persistent>"), Global("<key>")
ENCODE = Global("_codecs.encode")

_U32, _I32, _F64 = (struct.Struct(code).unpack_from for code in ("<I", "<i", ">d"))
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
# The opcodes of strings and long integers, with the size of the length that follows each.
_COUNTED = {0x58: 4, 0x8C: 1, 0x8D: 8, 0x43: 1, 0x42: 4, 0x8E: 8, 0x96: 8, 0x55: 1, 0x54: 4, 0x8A: 1, 0x8B: 4}
_TEXT, _OLD_STRING, _LONG = (0x58, 0x8C, 0x8D), (0x55, 0x54), (0x8A, 0x8B)
_LINES = {**dict.fromkeys(b"ILFSVPgp", 1), **dict.fromkeys(b"ci", 2)}


def load(
    stream: Stream, offset: int = 0, fold: Callable[[Record], bool] | None = None, budget: Budget | None = None
) -> Pickle:
    """The pickle at `offset`, of protocol 0 to 5. Sets become lists. Reads at most 64 KiB past its end.

    `fold` is for a caller that wants the tensors alone. It may rewrite a new record in a smaller form, and says
    whether it did; the old arguments are then let go. So are long runs of numbers in a large pickle's lists, which a
    data set or a sampler may have millions of: each becomes None.
    """
    budget = budget or Budget()
    with suppress(_MemoEntryDropped):
        return _Unpickler(stream, offset, fold, _RECENT, budget).run()
    return _Unpickler(stream, offset, fold, 0, budget).run()


def as_dict(value: Any) -> dict[Any, Any] | None:
    """The entries of a dict, or of an object that was filled as one."""
    if type(value) is Record:
        if value.kind == "collections.OrderedDict" and value.args and type(value.args[0]) is list:  # from Python 2
            return {_key(pair[0]): pair[1] for pair in value.args[0] if type(pair) in (list, tuple) and len(pair) == 2}
        value = value.contents
    return value if type(value) is dict else None


def attributes(value: Any) -> dict[Any, Any]:
    """The attributes that the pickle would set on an object, those in slots too."""
    state = value.state if type(value) is Record else None
    if type(state) is tuple and len(state) == 2 and all(part is None or type(part) is dict for part in state):
        return {**(state[0] or {}), **(state[1] or {})}
    return as_dict(state) or {}


def _key(value: Any) -> Any:
    """Wraps a dict key that is unsafe to hash: a nested tuple can take for ever, and huge integers can collide."""
    kind = type(value)
    unsafe = kind in (tuple, list, dict) or (kind is int and value.bit_length() > 64)
    return Record(KEY, (value,)) if unsafe else value


def _contents(target: Any, kind: type) -> Any:
    if type(target) is Record:
        if target.contents is None:
            target.contents = kind()
        target = target.contents
    if type(target) is not kind:
        raise TypeError
    return target


def _set_items(target: Any, values: list[Any]) -> None:
    _contents(target, dict).update(zip(map(_key, values[::2]), values[1::2], strict=True))


def _index(line: bytes) -> int:
    if not line.isdigit():
        raise ValueError
    return int(line)


def _call(maker: Any, args: Any) -> Record:
    if type(args) is not tuple:
        raise TypeError
    return Record(maker, args)


class _MemoEntryDropped(Exception):
    """The pickle refers again to an argument of a folded record. torch's own never do."""


class _Unpickler:
    def __init__(
        self, stream: Stream, offset: int, fold: Callable[[Record], bool] | None, recent: int, budget: Budget
    ) -> None:
        self.fold, self.recent = fold, recent
        self.stream, self.start = stream, offset
        self.data, self.base = b"", offset  # a window on the stream, and where it starts
        self.valid = 0  # at the end of the stream, zeros follow this much of the window
        self.step = 1 << 10
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: list[Any] = []
        self.gaps = self.storages = 0
        self.budget, self.excused = budget, -budget.spent  # the operations that do not count against it
        self.result = Pickle(globals={ENCODE.name: ENCODE})

    def run(self) -> Pickle:
        """The operations that make up nearly all of a checkpoint are here, commonest first, for speed."""
        stack, memo, marks, push, pop = self.stack, self.memo, self.marks, self.stack.append, self.stack.pop
        data, at, safe = b"", 0, 0
        skipping_from = self.start + _LARGE_PICKLE + 1 if self.fold else 1 << 63
        try:
            for count in range(MAX_OPERATIONS):
                if at >= safe:
                    self.check_budget(count)
                    at = self.fill(at, 1)
                    data, safe = self.data, min(self.valid, len(self.data) - _MARGIN + 1)
                code = data[at]
                at += 1
                if code == 0x72:  # LONG_BINPUT
                    if (index := _U32(data, at)[0]) == len(memo):
                        memo.append(stack[-1])
                    else:
                        self.put(index)
                    at += 4
                elif code == 0x68:  # BINGET
                    at += 1
                    push(self.get(data[at - 1]))
                elif code == 0x4B:  # BININT1
                    push(data[at])
                    at += 1
                elif code == 0x4D:  # BININT2
                    push(data[at] | data[at + 1] << 8)
                    at += 2
                elif code == 0x28:  # MARK
                    if self.base < skipping_from or not (batch := _NUMBER_BATCH.match(data, at, self.valid)):
                        marks.append(len(stack))
                    else:
                        _contents(stack[-1], list).extend([None] * 1000)
                        at, self.excused = batch.end(), self.excused - 1000 // _NUMBERS_AN_OPERATION
                elif code == 0x74:  # TUPLE
                    mark = marks.pop()
                    stack[mark:] = (tuple(stack[mark:]),)
                elif code == 0x52 or code == 0x81:  # REDUCE, NEWOBJ
                    args = pop()
                    stack[-1] = _call(stack[-1], args)
                    if args:
                        self.fold_newest()
                elif code == 0x58 and (length := _U32(data, at)[0]) <= _SHORT:  # BINUNICODE
                    at += 4 + length
                    push(data[at - length : at].decode("utf-8", "surrogatepass"))
                elif code in _CONSTANTS:
                    push(_CONSTANTS[code])
                elif code == 0x85:  # TUPLE1
                    stack[-1] = (stack[-1],)
                elif code == 0x86:  # TUPLE2
                    stack[-2:] = [(stack[-2], stack[-1])]
                elif code == 0x51:  # BINPERSID
                    self.persistent(pop())
                elif code == 0x94:  # MEMOIZE
                    memo.append(stack[-1])
                elif code == 0x71:  # BINPUT
                    at += 1
                    self.put(data[at - 1])
                elif code == 0x6A:  # LONG_BINGET
                    at += 4
                    push(self.get(_U32(data, at - 4)[0]))
                elif code == 0x7D or code == 0x5D or code == 0x8F:  # EMPTY_DICT, EMPTY_LIST, EMPTY_SET
                    push({} if code == 0x7D else [])
                    self.excused -= 1  # the most memory for one operation, so it counts twice
                elif code == 0x2E:  # STOP
                    self.budget.spent = self.check_budget(count)
                    self.result.value, self.result.end, self.result.operations = pop(), self.base + at, count
                    return self.result
                elif code in _COUNTED or code in _LINES:
                    self.check_budget(count)
                    start, at = at, 0
                    at = self.counted(code, start) if code in _COUNTED else self.textual(code, start)
                    data, safe = self.data, min(self.valid, len(self.data) - _MARGIN + 1)
                else:
                    at += self.other(code, at)
        except (LookupError, TypeError, ValueError):
            if at > self.valid:
                raise Truncated("is cut short inside its pickle") from None
            raise FormatError("has a damaged pickle") from None
        raise FormatError(f"has a pickle of more than {MAX_OPERATIONS:,} operations")

    def check_budget(self, count: int) -> int:
        """Gives what is spent. Tensors save nothing up for later operations."""
        self.excused = min(self.excused, count)
        if count - self.excused > MAX_OTHER_OPERATIONS:
            raise FormatError(f"has a pickle of more than {MAX_OTHER_OPERATIONS:,} operations besides its tensors")
        return count - self.excused

    def get(self, index: int) -> Any:
        if (value := self.memo[index]) is _DROPPED:
            raise _MemoEntryDropped if self.recent else KeyError
        return value

    def put(self, index: int) -> None:
        if (gap := index - len(self.memo)) > 0:
            self.gaps += gap
        if self.gaps > _MAX_MEMO_GAPS:
            raise KeyError
        self.memo += [_DROPPED] * (gap + 1)
        self.memo[index] = self.stack[-1]

    def fold_newest(self) -> None:
        """Folds the newest record, and takes its arguments out of the memo, which would keep them to the end."""
        memo, args = self.memo, self.stack[-1].args
        if self.fold and self.fold(self.stack[-1]):
            own = (id(args), *map(id, args))
            for index in range(max(0, len(memo) - self.recent), len(memo)):
                if type(value := memo[index]) in (tuple, Record) and id(value) in own:
                    memo[index] = _DROPPED

    def extend(self, values: list[Any]) -> None:
        if self.base > self.start + _LARGE_PICKLE and len(values) > MAX_RANK and {int, float} >= set(map(type, values)):
            self.excused += len(values) - len(values) // _NUMBERS_AN_OPERATION
            values = [None] * len(values) if self.fold else values
        _contents(self.stack[-1], list).extend(values)

    def fill(self, at: int, length: int) -> int:
        """Makes the window hold `length` bytes from `at`, and gives their new position in it."""
        self.check_limit(at + length)
        if length > MAX_TEXT_BYTES:
            raise FormatError(f"has a text of more than {MAX_TEXT_BYTES >> 20} MiB in its pickle")
        kept = self.data[at : self.valid]
        self.base += at
        wanted = max(self.step, length + _MARGIN - len(kept))
        self.step = min(2 * self.step, _LARGEST_READ)
        fresh = self.stream.read(self.base + len(kept), wanted)
        self.valid = len(kept) + len(fresh)
        if self.valid < length:
            raise Truncated("is cut short inside its pickle")
        self.data = kept + fresh + (bytes(_MARGIN) if len(fresh) < wanted else b"")
        return 0

    def check_limit(self, at: int) -> None:
        if self.base + at > self.start + MAX_HEADER_BYTES:
            raise FormatError(f"has a pickle of more than {MAX_HEADER_BYTES >> 20} MiB")

    def marked(self) -> list[Any]:
        mark = self.marks.pop()
        values = self.stack[mark:]
        del self.stack[mark:]
        return values

    def persistent(self, identity: Any) -> None:
        self.storages, self.excused = self.storages + 1, self.excused + _TENSOR_OPERATIONS
        if self.storages > MAX_TENSORS:
            raise too_many_tensors()
        self.stack.append(Record(PERSISTENT, (identity,)))
        self.fold_newest()

    def named(self, module: Any, name: Any) -> Global:
        if type(module) is not str or type(name) is not str or len(module) + len(name) > 4096:
            raise TypeError
        return self.result.globals.setdefault(f"{module}.{name}", Global(f"{module}.{name}"))

    def counted(self, code: int, at: int) -> int:
        start = at + _COUNTED[code]
        length = int.from_bytes(self.data[at:start], "little")
        self.check_limit(start + length)
        is_bytes = bool(self.stack) and self.stack[-1] is ENCODE if code in _TEXT else code not in _LONG
        if is_bytes and length > _SHORT:
            self.stack.append(LongBytes(self.base + start, length, as_text=code in _TEXT))
            return start + length
        if start + length > self.valid:
            start = self.fill(at, start - at + length) + start - at
        raw = self.data[start : start + length]
        if code in _LONG:
            self.stack.append(int.from_bytes(raw, "little", signed=True))
        elif code in _TEXT or code in _OLD_STRING:
            self.stack.append(raw.decode("utf-8", "surrogatepass" if code in _TEXT else "surrogateescape"))
        else:
            self.stack.append(raw)
        return start + length

    def textual(self, code: int, at: int) -> int:
        lines = []
        for _ in range(_LINES[code]):
            while (end := self.data.find(b"\n", at, self.valid)) < 0:
                self.step = max(self.step, self.valid - at)
                at = self.fill(at, self.valid - at + 1)
            lines.append(self.data[at:end])
            at = end + 1
        line, push = lines[0], self.stack.append
        match chr(code):
            case "c":
                push(self.named(line.decode(), lines[1].decode()))
            case "i":
                push(Record(self.named(line.decode(), lines[1].decode()), tuple(self.marked())))
            case "I" | "L":
                push(line == b"01" if line in (b"00", b"01") else int(line.removesuffix(b"L")))
            case "F":
                push(float(line))
            case "S":
                push(codecs.decode(line[1:-1], "unicode_escape").encode("latin-1").decode("utf-8", "surrogateescape"))
            case "V":
                push(line.decode("raw_unicode_escape"))
            case "P":
                self.persistent(line.decode())
            case "g":
                push(self.get(_index(line)))
            case "p":
                self.put(_index(line))
        return at

    def other(self, code: int, at: int) -> int:
        """Gives the size of the operation's argument."""
        stack, push, pop = self.stack, self.stack.append, self.stack.pop
        match chr(code):
            case "J":  # BININT
                push(_I32(self.data, at)[0])
                return 4
            case "G":  # BINFLOAT
                push(_F64(self.data, at)[0])
                return 8
            case "u" | "s":  # SETITEMS, SETITEM
                values = self.marked() if code == 0x75 else [pop(-2), pop()]
                _set_items(stack[-1], values)
            case "e" | "\x90" | "a":  # APPENDS, ADDITEMS, APPEND
                self.extend([pop()] if code == 0x61 else self.marked())
            case "\x87":  # TUPLE3
                push((pop(-3), pop(-2), pop()))
            case "b":  # BUILD
                state = pop()
                if type(stack[-1]) is not Record:
                    raise TypeError
                if state and stack[-1].state is None and stack[-1].kind.startswith(("torch.", "numpy.")):
                    self.excused += _TENSOR_OPERATIONS
                stack[-1].state = state
            case "\x93":  # STACK_GLOBAL
                push(self.named(pop(-2), pop()))
            case "\x92":  # NEWOBJ_EX
                record, keywords = _call(pop(-3), pop(-2)), pop()
                record.contents = as_dict(keywords) or None
                push(record)
            case "l" | "\x91":  # LIST, FROZENSET
                push(self.marked())
            case "d":  # DICT
                values = self.marked()
                push({})
                _set_items(stack[-1], values)
            case "o":  # OBJ
                maker, *args = self.marked()
                push(Record(maker, tuple(args)))
            case "0":  # POP, which also takes a mark
                (self.marks if self.marks and self.marks[-1] == len(stack) else stack).pop()
            case "1":  # POP_MARK
                self.marked()
            case "2":  # DUP
                push(stack[-1])
            case "\x80":  # PROTO
                if self.data[at] > 5:
                    raise FormatError(f"has a pickle of the unknown protocol {self.data[at]}")
                return 1
            case "\x95":  # FRAME
                return 8
            case "\x82" | "\x83" | "\x84":  # EXT1, EXT2, EXT4
                push(Global("<extension>"))
                return 1 << code - 0x82
            case _:  # out-of-band buffers too: their bytes are not in the file
                raise ValueError
        return 0
