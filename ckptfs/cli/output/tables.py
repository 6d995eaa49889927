"""What a command found, as a table that fits the terminal or as JSON."""

import json
import shutil
import sys
from collections.abc import Iterable, Sequence

import click

from ckptfs.cli.output.text import printable

_GAP = "  "
_READABLE = 32
_NARROWEST = 10


def print_json(value: object) -> None:
    """Print strict JSON, in which NaN and the infinities are null."""
    click.echo(json.dumps(json.loads(json.dumps(value, default=repr), parse_constant=lambda _: None)))


def print_lines(lines: Iterable[str], err: bool = False) -> None:
    click.echo("".join(f"{printable(line)}\n" for line in lines), nl=False, err=err)


def print_table(header: str, rows: Iterable[Sequence[str]]) -> None:
    """Print a table. Cells are shortened only for a terminal. See `layout` for `header`."""
    print_lines(layout(header, rows, shutil.get_terminal_size().columns if sys.stdout.isatty() else None))


def layout(header: str, rows: Iterable[Sequence[str]], width: int | None) -> list[str]:
    """`header` has a word for each column, after > for numbers and ~ for text that may be shortened to fit.

    Columns with nothing in them are left out, and so are those after ? where that keeps the text readable.
    """
    body = [[printable(cell) for cell in row] for row in rows]
    words = header.split()
    table = [[word.lstrip(">~?") for word in words], *body]
    sizes = {i: max(_cells(row[i]) for row in table) for i in range(len(words)) if any(row[i] for row in body)}
    elastic = [index for index in sizes if words[index].startswith("~")]

    def excess() -> int:
        return sum(sizes.values()) + len(_GAP) * (len(sizes) - 1) - width if width else 0

    for index in [index for index in reversed(sizes) if words[index].startswith("?")]:
        if excess() > sum(max(sizes[each] - _READABLE, 0) for each in elastic):
            del sizes[index]
    while elastic and excess() > 0 and sizes[widest := max(elastic, key=sizes.__getitem__)] > _NARROWEST:
        sizes[widest] -= 1
    return [_GAP.join(_fit(row[i], size, words[i]) for i, size in sizes.items()).rstrip() for row in table if body]


def shorten(text: str, size: int) -> str:
    """Cut out the middle of a text. It keeps more of the end, where names differ most."""
    short, keep = text, min(size, len(text)) - 1
    while _cells(short) > size:
        short, keep = f"{text[: keep // 4]}…{text[len(text) - keep + keep // 4 :]}", keep - 1
    return short


def _fit(cell: str, size: int, word: str) -> str:
    cell = shorten(cell, size)
    padding = " " * (size - _cells(cell))
    return padding + cell if word.startswith(">") else cell + padding


def _cells(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
