"""The mapping file: which layer goes where, one rule a line. What `convert` prints is one too."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ckptfs.errors import UsageError

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|->|#.*|(?:(?!->)[^\s"#])+|"')
_FORMS = "SOURCE -> TEMPLATE [OPTION=VALUE ...], drop SOURCE, or keep TEMPLATE"
_CHANNELS = r"none|[1-9][0-9]{0,8}", "a number of channels or none"
_OPTIONS = {"as": (r"[a-z-]+", "a kind of layer"), "flatten": _CHANNELS, "unflatten": _CHANNELS}


@dataclass(frozen=True)
class Rule:
    source: str | None  # None: the template's layer keeps its values
    target: str | None  # None: the source's layer is left out
    options: Mapping[str, str] = field(default_factory=dict)
    line: int = 0

    def error(self, problem: str) -> UsageError:
        return _error(self.line, problem)

    def __str__(self) -> str:
        if self.source is None:
            return f"keep {quoted(self.target or '')}"
        if self.target is None:
            return f"drop {quoted(self.source)}"
        options = "".join(f" {key}={value}" for key, value in self.options.items())
        return f"{quoted(self.source)} -> {quoted(self.target)}{options}"


def quoted(name: str) -> str:
    """`name` as a mapping file spells it, which is also safe on a terminal."""
    return name if re.fullmatch(r"(?:(?!->)[\w.:/+@-])+", name) else json.dumps(name)


def parse(text: str) -> list[Rule]:
    rules = []
    for number, line in enumerate(text.splitlines(), 1):
        if tokens := [token for token in _TOKEN.findall(line) if not token.startswith("#")]:
            rules.append(_rule(tokens, number))
    return rules


def table(rows: Iterable[tuple[str, str]]) -> str:
    """Lines with their comments in a column."""
    rows = list(rows)
    width = min(60, max((len(text) for text, _ in rows), default=0))
    return "".join(f"{text:{width}}  # {comment}\n" if comment else f"{text}\n" for text, comment in rows)


def _rule(tokens: list[str], line: int) -> Rule:
    match tokens:
        case [source, "->", target, *options]:
            return Rule(_name(source, line), _name(target, line), _options(" ".join(options), line), line)
        case [verb, name] if verb.lower() in ("drop", "keep"):
            name = _name(name, line)
            return Rule(name, None, line=line) if verb.lower() == "drop" else Rule(None, name, line=line)
    raise _error(line, f"expected {_FORMS}")


def _name(token: str, line: int) -> str:
    try:
        return str(json.loads(token)) if token.startswith('"') else token
    except ValueError:
        raise _error(line, "a quoted name is not closed, or has a bad escape") from None


def _options(text: str, line: int) -> dict[str, str]:
    options: dict[str, str] = {}
    for option in re.sub(" ?= ?", "=", text.lower()).split():
        key, _, value = option.partition("=")
        if key not in _OPTIONS or key in options:
            raise _error(line, f"unexpected {option!r}; a rule takes as=, flatten= and unflatten=, each once")
        pattern, meaning = _OPTIONS[key]
        if not re.fullmatch(pattern, value):
            raise _error(line, f"{key}= takes {meaning}, not {value!r}")
        options[key] = value
    return options


def _error(line: int, problem: str) -> UsageError:
    return UsageError(f"line {line} of the mapping: {problem}")
