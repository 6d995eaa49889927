"""The series that a save belongs to, and its place in it, from its name alone.

A series is the saves whose names differ only in their counters and metrics. Each number in a name is a counter, a
metric, or a label such as a seed or a learning rate. Labels stay part of the series' name, and a number that is in
doubt is a label: that splits a series, which keeps more, and never joins two.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ckptfs.catalog import file_names
from ckptfs.errors import UsageError

STEP, EPOCH, TIME, ANY = "{step}", "{epoch}", "{time}", "{any}"
NO_PATTERN = "none"  # as a model's pattern: only names that leave no doubt are numbered

_TOKEN = re.compile(
    rf"""
      (?P<time> (?<![0-9]) (?:{file_names.DATE}) (?:[-_+T.:\ ][0-9]{{2,6}}(?![0-9]))* )
    | (?P<label> [0-9]+-of-[0-9]+
        | (?<![0-9a-z]) (?!ba[0-9]+\b) (?=[0-9]*[a-f]) (?=[a-f]*[0-9]) [0-9a-f]{{6,}} (?![0-9a-z]) )
    | (?P<decimal> (?:(?<=[-_=])-)? (?: [0-9]+\.[0-9]+(?![0-9kM]) (?:e[-+]?[0-9]+)? | [0-9]e[-+][0-9]+
        | (?<![A-Za-z])(?:nan|inf)(?![A-Za-z]) ) )
    | (?P<count> [0-9]{{1,18}}(?:\.[0-9]+)?[kKM](?![A-Za-z]) | [0-9]{{1,18}}(?![0-9]) )
    | (?P<long> [0-9]+ )
    """,
    re.VERBOSE,
)
_WORD_BEFORE = re.compile(r"([A-Z]?[a-z]+|[A-Z]+)([-_=.+ ]?)$")
_WORD_AFTER = re.compile(r"([-_. ]?)([A-Za-z]+)")
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_PLACEHOLDER = re.compile(r"(\{[^{}]*\}|\*)")
_METRIC_WITH_DIGITS = re.compile(r"(?i)(\b|_)(f1|r2|top[0-9]+|\w+@[0-9]+)[-_=]$")
_CHANGING = re.compile(r"([0-9a-f]{6,}(?![g-z])|[0-9]+)([-+_.:][0-9]+)*")
_VERSION = re.compile(r"-v[0-9]+$")  # Lightning's mark for a second save under a name that is taken


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_EPOCH_WORDS = _set("epoch ep")
_STEP_WORDS = _set("step iter iteration it itr update episode round")
_PLURAL_WORDS = _set("steps iters iterations updates timesteps")
_CHECKPOINT_WORDS = _set("checkpoint ckpt cp chkpt")
_INNER_WORDS = _set("batch ba samples tokens")  # count within an epoch, or beside the step
_SAVE_WORDS = _CHECKPOINT_WORDS | _set("model models weights state save snapshot policy actor agent")
_METRIC_WORDS = _set(
    "loss acc accuracy err error score metric reward return ppl perplexity bleu rouge wer cer eer auc map ap iou "
    "miou dice psnr ssim lpips fid mse mae rmse val valid precision recall"
)
_SETTING_WORDS = _set("lr wd decay dropout drop momentum alpha beta gamma eps temp tau lambda ratio scale kl v ema")
_RUN_WORDS = _set("stage phase fold split seed run trial exp job version lr wd")
_PART_WORDS = _set("rank shard part worker gpu node tp pp mp dp")
_LABEL_WORDS = (
    (_SETTING_WORDS - {"ema"})
    | _PART_WORDS
    | _set(
        "seed seeds fold split version expert layer layers block head class client task trial run exp job stage phase "
        "member level size dim width depth patch batch bs len ctx vocab states top epochs x r b l h s p "
        "resnet resnext vgg densenet vit swin deit base small large tiny imagenet cifar llama gpt fp bf int"
    )
)


@dataclass(frozen=True, slots=True)
class Place:
    """Where a save stands."""

    series: str  # its name, with a placeholder for each counter and metric
    counters: tuple[int, ...]  # most significant first
    number: int | None = None  # the one that names it in models/; None where only a time orders it
    unit: str = ""  # what that counts, if a word tells: "step" or "epoch"
    # What besides the number tells it from another save. Files with equal numbers and no difference here are one step.
    others: tuple[int | str, ...] = ()
    is_guess: bool = False  # nothing in the name says that the number counts steps: `model_3.pt` may be of an ensemble


class _Number(NamedTuple):
    start: int
    end: int
    kind: str  # a group of _TOKEN
    value: int
    before: str  # the word that leads up to it, in lower case
    after: str
    is_apart: bool  # no letter touches it
    text: str


def place_of(name: str, *, directory: bool = False, parent: str = "", pattern: str = "") -> Place | None:
    """Read the name of a file or a directory. `pattern` is the model's own, and takes the place of all guesses."""
    if pattern and (matched := _by_pattern(name, pattern)):
        return matched
    text = name if directory else file_names.stem(name)
    numbers = list(_numbers(text))
    if firm := file_names.numbered(name, directory=directory, parent=parent):
        same = [each for each in numbers if each.kind == "count" and each.value == firm.number]
        if not same:  # its number lies in what looks like a hash or a decimal
            return Place(re.sub(r"[0-9]+", ANY, name), (firm.number,), firm.number, firm.unit)
        words = _EPOCH_WORDS if firm.unit == "epoch" else _STEP_WORDS | _CHECKPOINT_WORDS
        return _placed(name, numbers, next((each for each in same[::-1] if each.before in words), same[-1]), firm.unit)
    if pattern == NO_PATTERN or text.isdigit() or name.endswith(".npy") or "rng" in _words(text):
        return None
    for each in reversed([each for each in numbers if each.kind == "count"]):
        is_short_step = each.before == "s" and any(other.before == "e" for other in numbers)  # voice_e30_s1200
        if (unit := "step" if is_short_step else _unit(each)) and (not directory or _has_only_save_words(text)):
            return _placed(name, numbers, each, unit)
    if times := [each for each in numbers if each.kind == "time"]:
        if directory and _CHECKPOINT_WORDS.isdisjoint(_words(text)):  # a run is named by its start
            return None
        digits = re.sub(r"[^0-9]", "", times[-1].text)
        return Place(_series(name, numbers, {times[-1]: TIME}), (int(digits[:24].ljust(24, "0")),), is_guess=True)
    likely = [] if pattern else [each for each in numbers if _may_count(each, directory)]
    return _placed(name, numbers, likely[-1], "", is_guess=True) if likely else None


def matches(name: str, pattern: str) -> bool:
    """Whether a model's own pattern says that this is a step, whatever its format."""
    return bool(pattern) and any(regex.fullmatch(name) for regex in compiled(pattern))


def loosened(series: str) -> str:
    """The series with all its labels taken for text that changes from save to save, as a scheduled rate does."""
    stem = file_names.stem(series)
    return _CHANGING.sub(ANY, stem) + series[len(stem) :]


def are_of_one_run(one: Place, other: Place) -> bool:
    """Whether one series is named as the other plus a suffix, as exports of its steps are: `step-5_fp16.pt`."""
    short, long = sorted((file_names.stem(place.series) for place in (one, other)), key=len)
    labels = ([each for each in place.others if isinstance(each, str)] for place in (one, other))
    return bool(one.counters and other.counters) and long.startswith(short) and next(labels) == next(labels)


def suggested_pattern(series: str) -> str:
    """A pattern for `ckptfs config` that matches the names of this series."""
    return "".join(
        part if part in (STEP, EPOCH, TIME, ANY) else re.sub(r"[{}|]", "*", part) for part in _PLACEHOLDER.split(series)
    )


@functools.lru_cache(256)
def compiled(pattern: str) -> list[re.Pattern[str]]:
    """Each of a pattern's alternatives. Raises UsageError for one that is wrong."""
    meanings = {
        STEP: r"(?<![0-9])(?P<step>[0-9]{1,18}[kKM]?)(?![0-9])",
        EPOCH: r"(?<![0-9])(?P<epoch>[0-9]{1,18})(?![0-9])",
        TIME: r"(?P<time>[0-9][-+_.:T 0-9]{0,40}(?<=[0-9]))",
        ANY: ".*",
        "*": "(.*)",
    }
    found = []
    for each in pattern.split("|") if pattern != NO_PATTERN else ():
        parts = _PLACEHOLDER.split(each)
        counters = [part for part in parts[1::2] if part in (STEP, EPOCH, TIME)]
        if unknown := [part for part in parts[1::2] if part not in meanings]:
            raise UsageError(f"{unknown[0]} means nothing in a pattern: use {STEP}, {EPOCH}, {TIME}, {ANY} or *")
        if not counters or len(set(counters)) < len(counters) or "/" in each or len(parts[1::2]) - len(counters) > 3:
            raise UsageError(
                f"{each!r} is no pattern: give the name of a step's file or directory, as in 'model_{STEP}.pt', with "
                f"{STEP}, {EPOCH} or {TIME} once each, and at most three of {ANY} and *"
            )
        found.append(re.compile("".join(meanings.get(part) or re.escape(part) for part in parts), re.DOTALL))
    return found


def _by_pattern(name: str, pattern: str) -> Place | None:
    for position, regex in enumerate(compiled(pattern)):
        if match := regex.fullmatch(name):
            counts = {key: _value(match[key]) for key in ("time", "epoch", "step") if key in regex.groupindex}
            unit = next((key for key in ("step", "epoch") if key in counts), "")
            labels = [text for index, text in enumerate(match.groups(), 1) if index not in regex.groupindex.values()]
            series = pattern.split("|")[position].replace("*", "\0")
            series = functools.reduce(lambda text, label: text.replace("\0", label, 1), labels, series)
            others = tuple(value for key, value in counts.items() if key != unit)
            return Place(series, tuple(counts.values()), counts.get(unit), unit, (*others, *_run_labels(series)))
    return None


def _numbers(text: str) -> Iterator[_Number]:
    position = 0
    for match in _TOKEN.finditer(text):
        start, end, kind = *match.span(), match.lastgroup or ""
        before, after = _WORD_BEFORE.search(text, position, start), _WORD_AFTER.match(text, end)
        is_apart = not (before and not before[2]) and not (after and not after[1])
        value = _value(match[0]) if kind == "count" else 0
        words = before[1].lower() if before else "", after[2].lower() if after else ""
        yield _Number(start, end, kind, value, *words, is_apart, match[0])
        position = end


def _value(text: str) -> int:
    if text[-1] in "kKM":
        return round(float(text[:-1]) * (1_000_000 if text[-1] == "M" else 1000))
    return int(re.sub(r"[^0-9]", "", text))


def _words(text: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(text)]


def _has_only_save_words(text: str) -> bool:
    """Whether a directory is named as one save. Any other word may name a whole run, as in `bert_1000_steps/`."""
    return set(_words(text)) <= _SAVE_WORDS | _STEP_WORDS | _PLURAL_WORDS | _EPOCH_WORDS | {"k", "global"}


def _unit(number: _Number) -> str:
    """What a word on either side says that the number counts."""
    if number.before in _STEP_WORDS | _PLURAL_WORDS | _CHECKPOINT_WORDS and (number.is_apart or not number.after):
        return "step"
    if number.before in _EPOCH_WORDS:
        return "epoch"
    if number.before in _LABEL_WORDS | _METRIC_WORDS:
        return ""
    after = _PLURAL_WORDS | _STEP_WORDS if number.is_apart else _PLURAL_WORDS  # `4step` is a kind of model
    return "epoch" if number.after == "epoch" else "step" if number.after in after else ""


def _may_count(number: _Number, directory: bool) -> bool:
    is_year = 2015 <= number.value <= 2039 and len(number.text) == 4 and bool(number.value % 25)
    is_size = number.text.endswith("M")  # gpt_125M
    if number.kind != "count" or is_year or is_size or number.before in _LABEL_WORDS | _METRIC_WORDS:
        return False
    by_a_save = number.before in _SAVE_WORDS or number.after in _SAVE_WORDS
    if directory:
        return number.is_apart and by_a_save
    is_padded = len(number.text) >= 4 and number.text.startswith("0")
    return number.is_apart or (not number.after and (by_a_save or is_padded))


def _placed(name: str, numbers: list[_Number], main: _Number, unit: str, is_guess: bool = False) -> Place:
    """The place of a save whose `main` number is known."""
    ranks = {main: 0 if unit == "epoch" else 2}  # of the counters: epochs, checkpoints, steps, then finer ones
    for position, each in enumerate(numbers):
        if each is main or each.kind != "count":
            continue
        follows = numbers[position - 1] if position and numbers[position - 1].end + 1 == each.start else None
        leads = (
            numbers[position + 1] if numbers[position + 1 :] and each.end + 1 == numbers[position + 1].start else None
        )
        if each.before in _EPOCH_WORDS or (each.before == "e" and main.before == "s"):
            ranks[each] = 0
        elif each.before in _CHECKPOINT_WORDS or (is_guess and leads is main and _may_count(each, False)):
            ranks[each] = 1
        elif (
            each.before in _STEP_WORDS
            or (each.start > main.start and each.before in _INNER_WORDS)
            or (follows is main and each.value >= (10 if unit == "epoch" else max(main.value, 100)))
        ):
            ranks[each] = 3
    counters = sorted(ranks, key=lambda each: (ranks[each], each.start))
    marks = {each: EPOCH if ranks[each] < 2 else ANY for each in counters} | {main: EPOCH if unit == "epoch" else STEP}
    others = [each.value for each in counters if each is not main]
    series, values = _series(name, numbers, marks), tuple(each.value for each in counters)
    return Place(series, values, main.value, unit, (*others, *_run_labels(name)), is_guess)


def _run_labels(name: str) -> list[str]:
    """The parts of a name that tell one run from another. Saves that differ in them are never one step."""
    text = file_names.stem(name)
    labels = (each for each in _numbers(text) if each.before in _RUN_WORDS and each.kind in ("count", "decimal"))
    return [*(each.before + each.text for each in labels), *_VERSION.findall(text)]


def _series(name: str, numbers: list[_Number], counters: dict[_Number, str]) -> str:
    """What comes before the first counter names the run, and what comes after it describes the one save."""
    first = min(each.start for each in counters)
    for each in reversed(numbers):
        is_metric = each.kind in ("decimal", "count") and each.before in _METRIC_WORDS
        is_metric |= each.kind == "decimal" and bool(_METRIC_WITH_DIGITS.search(name, 0, each.start))
        describes = each.kind == "time" or (each.kind == "decimal" and each.before not in _SETTING_WORDS)
        varies = is_metric or (each.start > first and (describes or each.before in _PART_WORDS))
        if mark := counters.get(each, ANY if varies else ""):
            name = name[: each.start] + mark + name[each.end :]
    return name
