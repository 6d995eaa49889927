"""`ckptfs convert`."""

from pathlib import Path

import click

from ckptfs.cli.options import single_option
from ckptfs.cli.output import text
from ckptfs.cli.output.tables import print_lines
from ckptfs.errors import CkptfsError, UsageError

_PATH = click.Path(path_type=Path)


@click.command()
@click.argument("source", type=_PATH)
@click.argument("dest", type=_PATH)
@single_option("--like", type=_PATH, metavar="TEMPLATE", help="Translate to the framework that saved this checkpoint.")
@single_option("--map", "map_file", type=_PATH, metavar="FILE", help="Rules for what the two files leave open.")
@single_option("--group", metavar="NAME", help="The tensors to take, such as ema.  [default: the model]")
@single_option("--strip-prefix", metavar="TEXT", help="Remove this from the start of names, as in module.")
def convert(
    source: Path, dest: Path, like: Path | None, map_file: Path | None, group: str | None, strip_prefix: str | None
) -> None:
    """Write a checkpoint in another format, or for another framework.

    SOURCE is a file, a checkpoint's prefix, a directory or a mounted step. The suffix of DEST gives its format. Names
    and values stay as they are, unless --like names a freshly initialised checkpoint of the same architecture from
    torch, Keras or MXNet: then DEST is what that framework loads, and the mapping of layers is printed.
    """
    from ckptfs.adapters.translation.map_file import parse, quoted
    from ckptfs.adapters.translation.translate import Unsettled
    from ckptfs.operations.copying import conversion

    if map_file and not like:
        raise UsageError("--map needs --like")
    try:
        rules = parse(map_file.read_text("utf-8-sig")) if map_file else []
        done = conversion.convert(source, dest, group=group, strip_prefix=strip_prefix or "", like=like, rules=rules)
    except Unsettled as error:
        click.echo(error.proposal, nl=False)
        raise UsageError(f"{error}; save the printed mapping, edit it, and pass it with --map") from None
    except UnicodeDecodeError:
        raise UsageError(f"{map_file} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        temporary = str(error.filename).endswith(".tmp")
        raise CkptfsError(f"{dest if temporary or not error.filename else error.filename}: {error.strerror}") from None
    click.echo(done.mapping, nl=False)
    if problem := done.source.group.checkpoint.problem:
        print_lines([f"Warning: {source}: {problem}"], err=True)
    others = f"; not taken: {', '.join(map(quoted, done.source.others))}" if done.source.others else ""
    print_lines([f"Wrote {text.count(done.tensors, 'tensor')} ({text.size(done.size)}) to {dest}{others}"], err=True)
