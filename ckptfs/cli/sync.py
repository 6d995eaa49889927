"""`ckptfs sync`."""

import logging
import os
import resource
import signal
from contextlib import closing
from typing import TYPE_CHECKING

import click

from ckptfs import control
from ckptfs.cli import metrics, service, text
from ckptfs.cli.options import DURATION, Access, store_options
from ckptfs.cli.progress import progress
from ckptfs.cli.retention import retention_options
from ckptfs.cli.tables import print_lines
from ckptfs.errors import CkptfsError, NotFound, UsageError
from ckptfs.tree.retention import Policy

if TYPE_CHECKING:
    from ckptfs.daemon.loop import Loop
    from ckptfs.daemon.pull import Pull
    from ckptfs.daemon.push import Push

log = logging.getLogger(__name__)

_FORMS = ("safetensors", "pt", "npz", "h5", "params", "layers")
_LISTED = 10


@click.command()
@click.argument("directory", metavar="DIR")
@click.argument("store")
@click.option("--model", required=True, metavar="NAME", help="DIR stands for runs/NAME.")
@click.option("--once", is_flag=True, help="Make one pass, and fail unless all was transferred.")
@click.option("--delete", is_flag=True, help="Delete from the store what is deleted in DIR.")
@click.option("--pull", is_flag=True, help="Bring complete steps from the store into DIR.")
@click.option("--step", metavar="STEP", help="With --pull: only this step, such as latest.")
@click.option("--as", "form", type=click.Choice(_FORMS), help="With --pull: only the weights, in this form.")
@click.option("--settle", type=DURATION, default="5s", help="The quiet time where a file's writer cannot be seen.")
@click.option("--grace", type=DURATION, default="1h", help="How long deleted and replaced files are kept.")
@retention_options
@service.metrics_option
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
    grace: float,
    metrics_port: int | None,
) -> None:
    """Mirror a local directory to a model in the store, or with --pull the other way.

    It runs until SIGTERM or Ctrl-C, and then stores what is finished before it exits.
    """
    from ckptfs.store.allocator import tune_allocator

    if pull and (delete or not policy.keeps_everything):
        raise UsageError("--pull deletes nothing: leave out --delete and the --keep options")
    if not pull and (step or form):
        raise UsageError("--step and --as need --pull")
    if once and metrics_port:
        raise UsageError("--metrics-port is for a daemon: leave out --once")
    base = _model_path(model)
    directory = _checked_directory(directory, store, access, must_exist=once and not pull)
    tune_allocator()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # all files of a step are held open
    if not once:
        service.start_logging()
    if pull:
        from ckptfs.daemon.pull import Pull

        with access.reading(store) as opened, closing(Pull(opened, directory, base, step, form)) as puller:
            return _pull_once(puller) if once else _keep_pulling(puller, directory, metrics_port)
    from ckptfs.daemon.push import Options, Push

    options = Options(delete, policy, settle, grace)
    with access.writing(store, existing=False) as opened, closing(Push(opened, directory, base, options)) as pusher:
        return _push_once(pusher) if once else _keep_pushing(pusher, metrics_port)


def _model_path(model: str) -> tuple[str, ...]:
    from ckptfs.tree.catalog import TOP_MODEL
    from ckptfs.tree.conflicts import NAME_MAX
    from ckptfs.tree.steps import is_temporary

    base = tuple(filter(None, model.split("/")))
    unfit = [name for name in base if name in (".", "..") or is_temporary(name) or len(os.fsencode(name)) > NAME_MAX]
    if unfit or base in ((), (TOP_MODEL,)):
        raise UsageError(f"{model!r} cannot name a model: give a path below runs/, such as gpt2 or team/bert")
    return base


def _checked_directory(directory: str, store: str, access: Access, must_exist: bool) -> str:
    from ckptfs.store.places import default_cache_dir, is_inside, is_local, refuse_inside

    if "://" in directory or not is_local(directory):
        raise UsageError("DIR is a local directory, and comes before STORE with --pull too")
    directory = os.path.realpath(directory)
    if os.path.exists(directory) and not os.path.isdir(directory):
        raise UsageError(f"{directory} is not a directory")
    if must_exist and not os.path.exists(directory):
        raise NotFound(f"there is no directory {directory}")
    url = os.path.abspath(os.path.expanduser(store)) if is_local(store) else store
    refuse_inside(url, directory, "a directory that is synced")
    if is_inside(url, directory) or is_inside(os.path.abspath(access.cache_dir or default_cache_dir()), directory):
        raise UsageError(f"neither the store nor the cache may be inside {directory}")
    if (mountpoint := control.mountpoint_of(directory)) and control.ask(mountpoint, "status")["store"] == url.rstrip(
        "/"
    ):
        raise UsageError(f"{directory} is in a mount of this very store, so it needs no sync")
    return directory


def _start_loop() -> "Loop":
    from ckptfs.daemon.loop import Loop

    def stop(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait
        loop.stop()

    loop = Loop()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGTERM:  # as nohup leaves it
            signal.signal(number, stop)
    return loop


def _keep_pushing(push: "Push", metrics_port: int | None) -> None:
    from ckptfs.daemon.watching import Watcher

    loop, scanner = _start_loop(), push.scanner
    if metrics_port:
        metrics.serve(
            metrics_port,
            push.store,
            scanner.base,
            lambda: push.pending_bytes,
            lambda: push.failures + bool(loop.problem),
        )
    push.watcher = Watcher(scanner, loop.wake)
    waiting = "" if os.path.isdir(scanner.directory) else ", once it exists"
    log.info("syncing %s to runs/%s in %s%s", scanner.directory, push.model, push.store.backend.url, waiting)
    service.notify("READY=1")
    loop.run(push.work)
    service.notify("STOPPING=1")
    log.info("stopping when all that is finished is stored")
    push.finish()
    for line in _unstored(push):
        log.warning("%s", line)
    log.info("stopped")


def _push_once(push: "Push") -> None:
    with progress("Storing") as push.progress:
        push.finish()
    lines = [f"Stored {text.count(push.stored_files, 'file')} ({text.size(push.stored_bytes)}) in runs/{push.model}."]
    if count := push.left_out():
        lines.append(f"Left out {count} files that were pruned or removed from the store.")
    print_lines(lines)
    if unstored := _unstored(push):
        print_lines(unstored, err=True)
        raise CkptfsError(f"not all of {push.scanner.directory} is stored")


def _unstored(push: "Push") -> list[str]:
    problems = sorted(push.problems().items())[:_LISTED]
    lines = [f"not stored: {push.scanner.place(path)} {problem}" for path, problem in problems]
    others = len(push.backlog.pending.keys() - dict(problems).keys())
    return lines + [f"not stored: {others} more files"] * bool(others)


def _keep_pulling(pull: "Pull", directory: str, metrics_port: int | None) -> None:
    loop = _start_loop()
    if metrics_port:
        metrics.serve(
            metrics_port,
            pull.store,
            pull.base,
            lambda: pull.pending_bytes,
            lambda: len(pull.problems) + bool(loop.problem),
        )
    log.info("pulling %s from %s into %s", pull.model, pull.store.backend.url, directory)
    service.notify("READY=1")
    loop.run(lambda: pull.work(lambda: loop.stopped))
    log.info("stopped")


def _pull_once(pull: "Pull") -> None:
    with progress("Pulling") as pull.progress:
        pull.pull(pull.newest())
    print_lines([f"Pulled {text.count(pull.pulled_steps, 'step')} ({text.size(pull.pulled_bytes)}) of {pull.model}."])
    if pull.problems:
        print_lines((f"not pulled: {name}: {error}" for name, error in pull.problems.items()), err=True)
        raise click.exceptions.Exit(max(getattr(error, "exit_code", 1) for error in pull.problems.values()))
