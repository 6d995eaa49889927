"""The picture of `ckptfs plot`: a row for each layer, a column for each step."""

import importlib.util
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ckptfs.cli.output.tables import shorten
from ckptfs.cli.output.text import printable
from ckptfs.errors import UsageError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ckptfs.operations.inspecting.comparison import LayerChange

_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_ROWS = 400
_MAX_STEP_LABELS = 40
_MAX_CROSSES = 5000
_ROW_INCHES = 0.14
_NAN, _INF, _STILL = "#e31a1c", "#ff7fe0", "#d9d9d9"


def check(path: str) -> None:
    """Check that the picture can be written, before the long work of measuring."""
    if not importlib.util.find_spec("matplotlib"):
        raise UsageError("plot needs matplotlib: pip install 'ckptfs[plot]'")
    if os.path.splitext(path)[1].lower() not in _SUFFIXES:
        raise UsageError(f"the name {path} gives no format; end it in {', '.join(_SUFFIXES)}")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise UsageError(f"{os.path.dirname(path)} is not a directory")


def draw(title: str, steps: Sequence[str], moves: Mapping[str, Sequence["LayerChange | None"]]) -> "Figure":
    import numpy as np
    from matplotlib.colors import ListedColormap, LogNorm
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    # The order of a file is mostly that of the network, unless its writer sorted it.
    names = sorted(moves, key=_natural) if list(moves) == sorted(moves) else list(moves)
    # A model with more layers than rows shows the most that any layer of a row did, so that no NaN is lost.
    starts = range(0, len(names), together := -(-len(names) // _MAX_ROWS))
    cells = [[(m.relative, m.nan, m.inf) if m else (None, 0, 0) for m in moves[name]] for name in names]
    relative, nan, inf = np.fmax.reduceat(np.array(cells, float), list(starts)).transpose(2, 0, 1)
    labels = [_label(names[start], 60) + (" …" if together > 1 else "") for start in starts]

    width = 2.0 + 0.06 * max(map(len, labels)) + min(max(0.3 * len(steps), 4.5), 14)
    figure = Figure((width, height := 2.2 + max(_ROW_INCHES * len(labels), 1)), layout="constrained")
    axes = figure.add_subplot()
    marks = np.select([nan > 0, inf > 0, relative == 0], [0, 1, 2], np.nan)
    moved = np.ma.masked_where(~(relative > 0) | ~np.isfinite(relative) | ~np.isnan(marks), relative)
    if moved.count():
        scale = LogNorm(min(moved.min(), moved.max() / 10), moved.max())
        image = axes.imshow(moved, norm=scale, aspect="auto", interpolation="nearest")
        bar = figure.colorbar(image, shrink=min(1, 4 / height), anchor=(0, 1), aspect=25, pad=0.02)
        bar.set_label("‖change‖ / ‖layer‖")
    axes.imshow(marks, ListedColormap([_NAN, _INF, _STILL]), vmin=0, vmax=2, aspect="auto", interpolation="nearest")
    rows, columns = np.nonzero(nan + inf)
    if rows.size <= _MAX_CROSSES:  # for those who cannot tell the colours apart
        axes.scatter(columns, rows, s=16, c="white", marker="x", linewidths=0.9)

    ticks = range(0, len(steps), -(-len(steps) // _MAX_STEP_LABELS))
    texts = [_label(steps[tick], 24) for tick in ticks]
    upright = len(texts) * (max(map(len, texts)) + 1) > 60
    axes.set_xticks(ticks, texts, fontsize=8, rotation=90 * upright, parse_math=False)
    axes.set_yticks(range(len(labels)), labels, fontsize=7, parse_math=False)
    axes.tick_params(top=True, labeltop=len(labels) > 40, length=2)
    axes.set_xlabel("step" if together == 1 else f"step (each row is the largest of {together} layers)")
    figure.suptitle(f"{_label(title, 40)}: change from the step before", parse_math=False)
    legend = {"has NaN": _NAN, "has Inf": _INF, "unchanged": _STILL, "nothing to compare": "white"}
    patches = [Patch(facecolor=colour, edgecolor="grey", label=label) for label, colour in legend.items()]
    figure.legend(handles=patches, loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    return figure


def save(figure: "Figure", path: str) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # one for each letter that the font lacks
        figure.savefig(path, dpi=110)


def _label(text: str, size: int) -> str:
    return shorten(printable(text), size)


def _natural(name: str) -> list[tuple[int, str]]:
    """Return a sort key that puts h.2 before h.10."""
    return [(len(part) if index % 2 else 0, part) for index, part in enumerate(re.split(r"(\d+)", name))]
