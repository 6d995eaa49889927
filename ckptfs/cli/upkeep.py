"""`ckptfs gc` and `verify`."""

import click

from ckptfs.cli import text
from ckptfs.cli.options import DURATION, Access, store_options
from ckptfs.errors import Damaged


@click.command()
@click.argument("store")
@click.option("--grace", type=DURATION, default="1h", help="Keep what was deleted or replaced within this time.")
@store_options
def gc(access: Access, store: str, grace: float) -> None:
    """Free the space that no file needs. Safe beside writers and readers."""
    from ckptfs.store.collector import collect

    with access.writing(store) as opened:
        done = collect(opened, grace)
    click.echo(f"Freed {text.size(done.freed_bytes)}; {text.size(done.stored_bytes)} is stored.")


@click.command()
@click.argument("store")
@store_options
def verify(access: Access, store: str) -> None:
    """Check every stored byte, and name what is damaged.

    Saving the same data again heals it. Exits with 5 if anything is damaged.
    """
    from ckptfs.cli.progress import progress
    from ckptfs.store import verification
    from ckptfs.tree.damage import damaged_steps

    with access.reading(store) as opened, progress("Verifying") as advance:
        found = verification.verify(opened, advance)
        steps = damaged_steps(opened, found.files)
    lines = [
        *(f"damaged file: runs/{'/'.join(path)}" for path in found.files),
        *(f"damaged step: models/{step}" for step in steps),
        *(f"damaged earlier version: runs/{'/'.join(path)}" for path in found.earlier),
        *(f"damaged metadata: {key}" for key in found.metadata),
    ]
    for line in lines:
        click.echo(text.printable(line))
    if lines:
        cure = "save the same data again to heal it, or delete the files" if found.files else "see docs/failures.md"
        raise Damaged(f"the store is damaged: {found.unrecorded or cure}")
    click.echo(f"Checked {text.size(found.checked_bytes)}; every file is whole.")
