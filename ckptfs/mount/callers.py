"""Which thread made a FUSE request, and whether it is dying."""

import enum
import gc
import signal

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
