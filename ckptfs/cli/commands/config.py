"""`ckptfs config`."""

import click

from ckptfs.cli import arguments
from ckptfs.cli.access import Access
from ckptfs.cli.options import DURATION, json_option, store_options
from ckptfs.cli.output import times
from ckptfs.cli.output.tables import print_json, print_lines
from ckptfs.errors import UsageError
from ckptfs.store.log.settings import GRACE, grace_of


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
    grace   how long deleted and replaced files can be restored, such as 12h or 7d
    """
    if key not in (None, GRACE):
        raise UsageError(f"{key!r} is no setting: there is only {GRACE}")
    if unset and (key is None or value is not None):
        raise UsageError("--unset takes a KEY and no VALUE")
    if key and (unset or value is not None):
        seconds = None if unset else DURATION.convert(value, None, None)
        with access.writing(store, existing=False) as opened:
            opened.configure(key, seconds)
    else:
        with access.reading(store) as opened:
            pass
    grace = grace_of(opened.log.state.settings)
    if as_json:
        print_json({GRACE: grace})
    else:
        print_lines([times.duration(grace) if key and value is None else f"{GRACE} {times.duration(grace)}"])
