"""Running `ckptfs sync`, once or until it is stopped, and what it reports."""

import logging
import os
import signal
from typing import TYPE_CHECKING

import click

from ckptfs.cli.output import text
from ckptfs.cli.output.progress import progress
from ckptfs.cli.output.tables import print_lines
from ckptfs.cli.services import metrics, supervisor
from ckptfs.errors import CkptfsError

if TYPE_CHECKING:
    from ckptfs.daemon.loop import Loop
    from ckptfs.daemon.pull.puller import Pull
    from ckptfs.daemon.push.pusher import Push

log = logging.getLogger(__name__)

_LISTED = 10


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


def keep_pushing(push: "Push", metrics_port: int | None) -> None:
    from ckptfs.daemon.push.watching import Watcher

    push.store.prepare_to_write()  # so that a service fails at its start, and not at the first save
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
    supervisor.notify("READY=1")
    loop.run(push.work)
    supervisor.notify("STOPPING=1")
    log.info("stopping when all that is finished is stored")
    push.finish()
    for line in _unstored(push):
        log.warning("%s", line)
    log.info("stopped")


def push_once(push: "Push") -> None:
    with progress("Storing") as push.progress:
        push.finish()
    lines = [f"Stored {text.count(push.stored_files, 'file')} ({text.size(push.stored_bytes)}) in runs/{push.model}."]
    if count := push.left_out():
        lines.append(f"Left out {text.count(count, 'file')}, pruned or removed from the store.")
    print_lines(lines)
    if unstored := _unstored(push):
        print_lines(unstored, err=True)
        raise CkptfsError(f"not all of {push.scanner.directory} is stored")


def _unstored(push: "Push") -> list[str]:
    problems = sorted(push.problems().items())[:_LISTED]
    lines = [f"not stored: {push.scanner.place(path)} {problem}" for path, problem in problems]
    others = len(push.backlog.pending.keys() - dict(problems).keys())
    return lines + [f"not stored: {text.count(others, 'more file')}"] * bool(others)


def keep_pulling(pull: "Pull", directory: str, metrics_port: int | None) -> None:
    loop = _start_loop()
    if metrics_port:
        metrics.serve(
            metrics_port,
            pull.store,
            pull.base,
            lambda: pull.pending_bytes,
            lambda: pull.failures + bool(loop.problem),
        )
    log.info("pulling %s from %s into %s", pull.model, pull.store.backend.url, directory)
    supervisor.notify("READY=1")
    loop.run(lambda: pull.work(lambda: loop.stopped))
    if problem := pull.store.log.problem:
        raise problem
    log.info("stopped")


def pull_once(pull: "Pull") -> None:
    with progress("Pulling") as pull.progress:
        pull.pull(pull.newest())
    print_lines([f"Pulled {text.count(pull.pulled_steps, 'step')} ({text.size(pull.pulled_bytes)}) of {pull.model}."])
    if pull.problems:
        print_lines((f"not pulled: {name}: {error}" for name, error in pull.problems.items()), err=True)
    if problem := pull.store.log.problem:  # a newer step may be among what is lost
        raise problem
    if pull.problems:
        raise click.exceptions.Exit(max(getattr(error, "exit_code", 1) for error in pull.problems.values()))
