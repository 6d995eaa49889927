"""`ckptfs config`."""

import click

from ckptfs.cli import arguments
from ckptfs.cli.access import Access, novelty
from ckptfs.cli.options import DURATION, json_option, store_options
from ckptfs.cli.output import times
from ckptfs.cli.output.tables import print_json, print_lines
from ckptfs.errors import NotFound, UsageError
from ckptfs.store.log.settings import DEFAULT_GRACE, GRACE, STEPS, Value


@click.command()
@arguments.store
@click.argument("key", required=False)
@click.argument("value", required=False)
@click.option("--unset", is_flag=True, help="Give KEY its default.")
@json_option
@store_options
def config(access: Access, store: str, key: str | None, value: str | None, unset: bool, as_json: bool) -> None:
    """Show or change the store's own settings, which hold on every machine.

    \b
    grace         how long deleted and replaced files can be restored, such as 12h or 7d
    steps.MODEL   how the model's steps are named, such as 'model_{step}.pt'
    """
    key = key and _checked_key(key)
    if unset and (not key or value is not None):
        raise UsageError("--unset takes a KEY and no VALUE")
    if key and (unset or value is not None):
        new, notice = None if value is None else _checked_value(key, value), novelty(store)
        with access.writing(store, existing=False) as opened:
            opened.configure(key, new)
            print_lines(filter(None, [notice]), err=True)
            found = {GRACE: DEFAULT_GRACE, **opened.log.state.settings}
    else:
        with access.reading(store) as opened:
            found = {GRACE: DEFAULT_GRACE, **opened.log.state.settings}
        if key and key not in found:
            raise NotFound(f"{key} is not set")
    found = {name: each for name, each in sorted(found.items()) if key in (None, name)}
    if as_json:
        return print_json(found)
    shown = {name: times.duration(float(each)) if name == GRACE else str(each) for name, each in found.items()}
    print_lines(shown.values() if key and value is None and not unset else map(" ".join, shown.items()))


def _checked_key(key: str) -> str:
    model = "/".join(filter(None, key.removeprefix(STEPS).removeprefix("runs/").removeprefix("models/").split("/")))
    if key != GRACE and not (key.startswith(STEPS) and model and key.isprintable()):
        raise UsageError(f"{key!r} is no setting: there are {GRACE} and {STEPS}MODEL")
    return key if key == GRACE else STEPS + model


def _checked_value(key: str, value: str) -> Value:
    from ckptfs.catalog.series import compiled

    if key == GRACE:
        return DURATION.convert(value, None, None)
    if not value.isprintable():
        raise UsageError("a pattern must be printable text: write * for the rest of a name")
    compiled(value)
    return value
