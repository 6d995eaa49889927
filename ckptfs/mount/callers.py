"""Which thread made a FUSE request, whether it is dying, and what it has open."""

import enum
import gc
import os
import signal
from contextlib import suppress

import pyfuse3
import trio

_EXITING = 0x4  # PF_EXITING
_HARMLESS = (signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH)
_STOPPING = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_NOT_FATAL = sum(1 << (number - 1) for number in (*_HARMLESS, *_STOPPING))


class CallerState(enum.Enum):
    RUNNING = enum.auto()  # or not known
    EXITING = enum.auto()  # with the status 0
    DYING = enum.auto()  # by a signal, or with another status


class CallerFound(BaseException):
    """Raised by the statfs handler while `caller_of` runs it, with the caller's thread id."""


is_finding_caller = False


def caller_of(task: trio.lowlevel.Task) -> int:
    """The id of the thread whose request the suspended `task` is handling, or 0.

    pyfuse3 gives no RequestContext to flush, fsync, read, write or readdir, and the thread that closes a file need not
    be the one that opened it. But each of its coroutines holds the request, and the one for statfs makes a context of
    any request. So that one is run with this request, and is stopped before it replies.
    """
    global is_finding_caller
    held: list[object] = [task.coro]
    for each in held:
        if "coroutine" in type(each).__name__ or "scope_struct" in type(each).__name__:  # Cython's frames
            held += gc.get_referents(each)
    request = next((each for each in held if type(each).__name__ == "_Container"), None)
    if request and (statfs := getattr(pyfuse3, "fuse_statfs_async", None)):
        is_finding_caller = True
        try:
            statfs(request).send(None)
        except CallerFound as answer:
            return int(answer.args[0])
        finally:
            is_finding_caller = False
    return 0


async def current_caller() -> int:
    """`caller_of` this task. Another task has to ask, since a running coroutine does not show what it holds."""
    task, found = trio.lowlevel.current_task(), []

    async def ask() -> None:
        found.append(caller_of(task))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask)
    return found[0]


def is_writing_to(thread: int, inode: int, ending: str) -> bool:
    """Whether a thread has a descriptor for writing to this inode, by a path with this ending. False if unknown.

    It reads only /proc, since a `stat` of the file would be a request to this very daemon.
    """
    with suppress(OSError):
        for number in os.listdir(f"/proc/{thread}/fd"):
            with suppress(FileNotFoundError):
                if os.readlink(f"/proc/{thread}/fd/{number}").endswith(ending):
                    with open(f"/proc/{thread}/fdinfo/{number}") as file:
                        info = dict(line.split(":", 1) for line in file)
                    if int(info.get("ino", 0)) == inode and int(info["flags"], 8) & os.O_ACCMODE != os.O_RDONLY:
                        return True
    return False


def state_of(thread: int) -> CallerState:
    """Read a thread's state from /proc.

    The kernel gives the id 0 for its own requests, and for a thread outside this process's PID namespace.
    """
    try:
        with open(f"/proc/{thread}/task/{thread}/status", "rb") as file:
            status = dict(line.split(b":", 1) for line in file)
        with open(f"/proc/{thread}/task/{thread}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()  # from the third on
    except OSError:
        return CallerState.RUNNING
    own, shared, blocked, ignored, caught = (
        int(status[name], 16) for name in (b"SigPnd", b"ShdPnd", b"SigBlk", b"SigIgn", b"SigCgt")
    )
    if (own | shared) & ~(blocked | ignored | caught | _NOT_FATAL):
        return CallerState.DYING
    flags, exit_code = int(fields[6]), int(fields[49])
    if flags & _EXITING:
        return CallerState.DYING if exit_code else CallerState.EXITING
    return CallerState.RUNNING
