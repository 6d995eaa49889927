"""`ckptfs ls`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ckptfs.cli import arguments, completion
from ckptfs.cli.access import Access
from ckptfs.cli.options import json_option, store_options
from ckptfs.cli.output import descriptions, text, times
from ckptfs.cli.output.tables import print_json, print_lines, print_table

if TYPE_CHECKING:
    from ckptfs.catalog.step import Step
    from ckptfs.operations.view import View
    from ckptfs.store.log.entries import Content

T = TypeVar("T")

_FLAWS = ("damaged", "mixed", "lacking", "diverged")


@click.command()
@arguments.store
@arguments.name("name", "[MODEL[/STEP]]", complete=completion.steps)
@json_option
@store_options
def ls(access: Access, store: str, name: str, as_json: bool) -> None:
    """List the models, the steps of a model, or the files of a step."""
    from ckptfs.operations.view import view_of

    with access.reading(store) as opened:
        view = view_of(opened)
        model, step = view.named(name)
        if step:
            return _files(view.models.step(view.runs, model, step), as_json)
        below = view.models_in(model)
        if model not in below:
            return _models(view, below, as_json)
        _steps(view, model, as_json)


def _models(view: "View", names: list[str], as_json: bool) -> None:
    def describe(model: str) -> dict[str, Any]:
        steps = view.models.steps(view.runs, model)
        size, saved = sum(map(descriptions.size_of, steps)), times.exact(max(map(descriptions.saved_ms, steps)))
        return {
            "model": model,
            "steps": len(steps),
            "latest": view.models.latest_name(view.runs, model),
            "size": size,
            "saved": saved,
        }

    found = _in_parallel(describe, names)
    if as_json:
        return print_json(found)
    if not found:
        print_lines(["No models: runs/ has no checkpoints."], err=True)
    rows = [
        [
            each["model"],
            str(each["steps"]),
            each["latest"] or "none",
            text.size(each["size"]),
            times.brief(each["saved"]),
        ]
        for each in found
    ]
    print_table("~MODEL >STEPS ~LATEST >SIZE SAVED", rows)


def _steps(view: "View", model: str, as_json: bool) -> None:
    timeline, latest = view.models.timeline(view.runs, model), view.models.latest_name(view.runs, model)
    steps = list(map(timeline.step, timeline.scan.steps.values()))
    found = _in_parallel(descriptions.describe_step, steps)
    for step, each in zip(steps, found, strict=True):
        obstacle = timeline.obstacle(step.listing)
        each |= {"latest": step.name == latest} | {flag: bool(obstacle and obstacle.kind == flag) for flag in _FLAWS}
    if as_json:
        return print_json(found)

    def row(step: dict[str, Any], numbers: dict[str, float]) -> list[str]:
        state = ", ".join(flag for flag in ("latest", "pinned", "incomplete", *_FLAWS) if step[flag])
        news = {key: value for key, value in numbers.items() if (key, str(value)) != ("step", step["step"])}
        return [step["step"], text.size(step["size"]), times.brief(step["saved"]), state, descriptions.metrics(news)]

    print_table("~STEP >SIZE SAVED STATE ~METRICS", map(row, found, (step.numbers for step in steps)))


def _files(step: "Step", as_json: bool) -> None:
    from ckptfs.catalog.lookup import shown
    from ckptfs.catalog.reindexing import needs_parsing

    def format_of(name: str, content: "Content") -> str:
        return step.reader.contents.layout(content).format if needs_parsing(name, content) else content.format

    described = descriptions.describe_step(step)  # this parses external objects side by side
    files: list[dict[str, Any]] = [
        {"path": shown(step.path_of(name)), "size": file.content.size, "format": format_of(name, file.content)}
        for name, file in step.files.items()
    ]
    if as_json:
        return print_json({**described, "files": files})
    print_table("~FILE >SIZE FORMAT", [[each["path"], text.size(each["size"]), each["format"]] for each in files])
    descriptions.warn_of_gaps(step)


def _in_parallel(describe: Callable[[T], dict[str, Any]], things: Sequence[T]) -> list[dict[str, Any]]:
    """Describe the items on several threads, since each may have to fetch a stored index."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(describe, things))
