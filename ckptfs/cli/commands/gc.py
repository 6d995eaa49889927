"""`ckptfs gc`."""

import click

from ckptfs.cli import arguments
from ckptfs.cli.access import Access
from ckptfs.cli.options import DURATION, store_options
from ckptfs.cli.output import text, times


@click.command()
@arguments.store
@click.option("--grace", type=DURATION, help="For this run, how long deleted files stay.  [default: the store's]")
@click.option(
    "--delete-hidden",
    is_flag=True,
    help="Also delete, for good and whatever the grace, the plain objects that were deleted, replaced or imported.",
)
@store_options
def gc(access: Access, store: str, grace: float | None, delete_hidden: bool) -> None:
    """Free the space that no file needs. Safe beside writers and readers."""
    from ckptfs.store import hidden_objects
    from ckptfs.store.collector import collect
    from ckptfs.store.log.holds import MAX_IDLE_SECONDS

    with access.writing(store) as opened:
        done = collect(opened, grace)
        holds = opened.log.state.holds
        if delete_hidden:
            sizes = [mark.file.content.size for mark in hidden_objects.delete_hidden(opened)]
            click.echo(f"Deleted {text.count(len(sizes), 'hidden object')} ({text.size(sum(sizes))}).")
    if done.held_until:
        click.echo(f"The log was repaired, so nothing is collected before {times.exact(int(done.held_until * 1000))}.")
    if holds:
        until = times.exact(int((max(hold.renewed for hold in holds.values()) + MAX_IDLE_SECONDS) * 1000))
        click.echo(f"Unfinished saves or open files keep some data. If their processes died, it goes by {until}.")
    click.echo(f"Freed {text.size(done.freed_bytes)}; {text.size(done.stored_bytes)} is stored.")
