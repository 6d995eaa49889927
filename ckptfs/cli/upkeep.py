"""`ckptfs gc` and `verify`."""

import click

from ckptfs.cli import arguments, text
from ckptfs.cli.access import Access
from ckptfs.cli.options import grace_option, store_options
from ckptfs.cli.progress import progress
from ckptfs.cli.tables import print_lines
from ckptfs.errors import Damaged


@click.command()
@arguments.store
@grace_option
@click.option(
    "--delete-hidden",
    is_flag=True,
    help="Also delete, for good and whatever the grace, the plain objects that were deleted, replaced or imported.",
)
@store_options
def gc(access: Access, store: str, grace: float, delete_hidden: bool) -> None:
    """Free the space that no file needs. Safe beside writers and readers."""
    from ckptfs.store import hidden
    from ckptfs.store.collector import collect

    with access.writing(store) as opened:
        done = collect(opened, grace)
        if delete_hidden:
            sizes = [mark.file.content.size for mark in hidden.delete_hidden(opened)]
            click.echo(f"Deleted {text.count(len(sizes), 'hidden object')} ({text.size(sum(sizes))}).")
    click.echo(f"Freed {text.size(done.freed_bytes)}; {text.size(done.stored_bytes)} is stored.")


@click.command()
@arguments.store
@store_options
def verify(access: Access, store: str) -> None:
    """Check every stored byte, and name what is damaged.

    Saving the same data again heals it. Exits with 5 if anything is damaged.
    """
    from ckptfs.store import verification
    from ckptfs.tree.damage import damaged_steps

    with access.reading(store) as opened, progress("Verifying") as advance:
        found = verification.verify(opened, advance)
        steps = damaged_steps(opened, found.files)
        has_plain = opened.plain.probe()
    lines = [
        *(f"damaged file: runs/{'/'.join(path)}" for path in found.files),
        *(f"damaged step: models/{step}" for step in steps),
        *(f"damaged earlier version: runs/{'/'.join(path)}" for path in found.earlier),
        *(f"damaged metadata: {key}" for key in found.metadata),
    ]
    print_lines(lines)
    if lines:
        cure = "save the same data again to heal it, or delete the files" if found.files else "see docs/failures.md"
        raise Damaged(f"the store is damaged: {found.unrecorded or cure}")
    click.echo(f"Checked {text.size(found.checked_bytes)}; every file is whole.")
    if has_plain:
        click.echo("Plain objects have no hash in ckptfs, and were not checked.")
