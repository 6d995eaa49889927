"""`ckptfs du`."""

import dataclasses

import click

from ckptfs.cli import arguments, completion
from ckptfs.cli.access import Access
from ckptfs.cli.options import json_option, store_options
from ckptfs.cli.output import text
from ckptfs.cli.output.tables import print_json, print_lines, print_table


@click.command()
@arguments.store
@arguments.name("model", "[MODEL]", complete=completion.models)
@json_option
@store_options
def du(access: Access, store: str, model: str, as_json: bool) -> None:
    """Show what each step takes, and what deleting it would free.

    SIZE is what its files read as, STORED is what they need in the store, and FREES is the part of that which no
    other file needs. With MODEL, only it and the models below it are listed.
    """
    from ckptfs.operations.inspecting.usage import usage
    from ckptfs.operations.view import view_of

    with access.reading(store) as opened:
        view = view_of(opened)
        only = view.named(model).model and view.model(model)
        names = view.models_in(only)
        found = usage(view)
    models = {name: found.models[name] for name in names}
    unneeded = max(found.stored - found.current - found.history - found.hidden, 0)
    if as_json:
        steps = {name: [{"step": k, **dataclasses.asdict(v)} for k, v in found.steps[name].items()] for name in models}
        totals = {name: getattr(found, name) for name in ("size", "stored", "current", "history")}
        totals |= {"plain": found.external, "hidden": found.hidden}
        listed = [{"model": name, **dataclasses.asdict(use), "steps": steps[name]} for name, use in models.items()]
        return print_json({**totals, "unneeded": unneeded, "models": listed, "other": dataclasses.asdict(found.other)})
    rows = []
    for name, use in models.items():
        rows += [(f"{name}/{step}", each) for step, each in found.steps[name].items()]
        rows += [(f"{name} (all)", use)] if len(found.steps[name]) > 1 else []
    rows += [("(other files)", found.other)] if found.other.size and not only else []
    print_table("~STEP >SIZE >STORED >FREES", [[name, *map(text.size, dataclasses.astuple(use))] for name, use in rows])
    parts = {"for files": found.current, "for earlier versions": found.history, "unneeded": unneeded}
    parts["in hidden plain objects, which `ckptfs gc --delete-hidden` deletes"] = found.hidden
    split = ", ".join(f"{text.size(size)} {what}" for what, size in parts.items() if size)
    summary = f"The store holds {text.size(found.size)} of files in {text.size(found.stored)}"
    print_lines([*[""] * bool(rows), f"{summary}.", *([f"Of that: {split}."] if found.stored > found.current else [])])
