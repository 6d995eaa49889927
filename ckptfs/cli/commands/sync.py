"""`ckptfs sync`."""

import os
import resource
from contextlib import closing, suppress

import click

from ckptfs import control
from ckptfs.cli import arguments
from ckptfs.cli.access import Access, novelty, url_of
from ckptfs.cli.commands.prune import retention_options
from ckptfs.cli.options import DURATION, grace_option, single_option, store_options
from ckptfs.cli.output.tables import print_lines
from ckptfs.cli.services import supervisor, sync_loops
from ckptfs.errors import NotFound, UsageError
from ckptfs.operations.retention import Policy
from ckptfs.store.log.settings import GRACE

_FORMS = ("safetensors", "pt", "npz", "h5", "params", "layers")


@click.command()
@click.argument("directory", metavar="DIR")
@arguments.store
@single_option("--model", required=True, metavar="NAME", help="DIR stands for runs/NAME.")
@click.option("--once", is_flag=True, help="Make one pass, and fail unless all was transferred.")
@click.option("--delete", is_flag=True, help="Delete from the store what is deleted in DIR.")
@click.option("--pull", is_flag=True, help="Bring complete steps from the store into DIR.")
@single_option("--step", metavar="STEP", help="With --pull: only this step, such as latest.")
@single_option("--as", "form", type=click.Choice(_FORMS), help="With --pull: only the weights, in this form.")
@click.option("--settle", type=DURATION, default="5s", help="The quiet time where a file's writer cannot be seen.")
@grace_option
@retention_options
@supervisor.metrics_option
@store_options
def sync(
    access: Access,
    policy: Policy,
    directory: str,
    store: str,
    model: str,
    once: bool,
    delete: bool,
    pull: bool,
    step: str | None,
    form: str | None,
    settle: float,
    grace: float | None,
    metrics_port: int | None,
) -> None:
    """Mirror a local directory to a model in the store, or with --pull the other way.

    It runs until SIGTERM or Ctrl-C, and then stores what is finished before it exits.
    """
    from ckptfs.operations.locating import model_directory
    from ckptfs.system.allocator import tune_allocator

    if pull and (delete or not policy.keeps_everything):
        raise UsageError("--pull deletes nothing: leave out --delete and the --keep options")
    if not pull and (step or form):
        raise UsageError("--step and --as need --pull")
    if once and metrics_port:
        raise UsageError("--metrics-port is for a daemon: leave out --once")
    model = arguments.in_store(store, model)
    _check_model(model)
    directory = _checked_directory(directory, store, access, must_exist=once and not pull)
    tune_allocator()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS names no hard limit, and refuses that as a soft one
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # all files of a step are held open
    if not once:
        supervisor.start_logging()
    if pull:
        from ckptfs.daemon.pull.puller import Pull

        with (
            access.reading(store) as opened,
            closing(Pull(opened, directory, model_directory(opened, model), step, form)) as puller,
        ):
            return sync_loops.pull_once(puller) if once else sync_loops.keep_pulling(puller, directory, metrics_port)
    from ckptfs.daemon.push.pusher import Push, PushOptions

    options, notice = PushOptions(delete, policy, settle), novelty(store)
    with (
        access.writing(store, existing=False) as opened,
        closing(Push(opened, directory, model_directory(opened, model), options)) as pusher,
    ):
        print_lines(filter(None, [notice]), err=True)
        if grace is not None:
            opened.configure(GRACE, grace)
        return sync_loops.push_once(pusher) if once else sync_loops.keep_pushing(pusher, metrics_port)


def _check_model(model: str) -> None:
    from ckptfs.catalog.file_names import is_temporary
    from ckptfs.catalog.lookup import readings
    from ckptfs.catalog.scanning import TOP_MODEL
    from ckptfs.store.log.entries import NAME_MAX

    base = () if ".." in model.split("/") else readings(model)[0].path
    unfit = [name for name in base if is_temporary(name) or len(os.fsencode(name)) > NAME_MAX]
    if unfit or base in ((), (TOP_MODEL,)):
        raise UsageError(f"{model!r} cannot name a model: give a path below runs/, such as gpt2 or team/bert")


def _checked_directory(directory: str, store: str, access: Access, must_exist: bool) -> str:
    from ckptfs.system.paths import is_local

    if "://" in directory or not is_local(directory):
        raise UsageError("DIR is a local directory, and comes before STORE with --pull too")
    directory = os.path.realpath(directory)
    if os.path.exists(directory) and not os.path.isdir(directory):
        raise UsageError(f"{directory} is not a directory")
    if must_exist and not os.path.exists(directory):
        raise NotFound(f"there is no directory {directory}")
    access.keep_apart(store, directory, "a directory that is synced")
    if control.locate(directory) and url_of(directory) == url_of(store):
        raise UsageError(f"{directory} is in a mount of this very store, so it needs no sync")
    return directory
