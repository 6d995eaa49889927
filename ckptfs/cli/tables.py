"""What a command found, as a table that fits the terminal or as JSON."""

import json
import shutil
import sys
from collections.abc import Iterable, Sequence

import click

from ckptfs.cli.text import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

_GAP = "  "
_NARROWEST = 10


def print_json(value: object) -> None:
    """Strict JSON, in which NaN and the infinities are null."""
    click.echo(json.dumps(json.loads(json.dumps(value, default=repr), parse_constant=lambda _: None)))


def print_lines(lines: Iterable[str], err: bool = False) -> None:
    click.echo("".join(f"{printable(line)}\n" for line in lines), nl=False, err=err)


def print_table(header: str, rows: Iterable[Sequence[str]]) -> None:
    """A pipe gets every cell whole. See `layout` for `header`."""
    print_lines(layout(header, rows, shutil.get_terminal_size().columns if sys.stdout.isatty() else None))


def layout(header: str, rows: Iterable[Sequence[str]], width: int | None) -> list[str]:
    """`header` has a word for each column, after > for numbers and ~ for text that may be shortened to fit.

    Columns with nothing in them are left out.
    """
    body = [[printable(cell) for cell in row] for row in rows]
    kept = [(index, word) for index, word in enumerate(header.split()) if any(row[index] for row in body)]
    words = [word for _, word in kept]
    table = [[word.lstrip(">~") for word in words], *([row[index] for index, _ in kept] for row in body)]
    sizes = [max(map(_cells, column)) for column in zip(*table, strict=True)]
    elastic = [index for index, word in enumerate(words) if word.startswith("~")]
    for _ in range(sum(sizes) + len(_GAP) * (len(sizes) - 1) - width if width and elastic else 0):
        widest = max(elastic, key=sizes.__getitem__)
        sizes[widest] -= sizes[widest] > _NARROWEST
    return [_GAP.join(map(_fit, row, sizes, words)).rstrip() for row in table if body]


def shorten(text: str, size: int) -> str:
    """Names differ at either end, so it is the middle that goes."""
    short, keep = text, min(size, len(text)) - 1
    while _cells(short) > size:
        short, keep = f"{text[: keep // 2]}…{text[len(text) - (keep + 1) // 2 :]}", keep - 1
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
