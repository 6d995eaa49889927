"""Starts the ranks of a job as forks, so that torch is imported once."""

import multiprocessing
import time


def fork_ranks(world, main, *arguments):
    """Runs `main(rank, world, *arguments)` in each, and gives their exit codes."""
    context, end = multiprocessing.get_context("fork"), time.monotonic() + 90
    ranks = [context.Process(target=main, args=(rank, world, *arguments)) for rank in range(world)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(max(end - time.monotonic(), 0))
        process.kill()
    return [process.exitcode for process in ranks]
