"""Keeps a forked child from waiting for a lock that another thread of its parent held.

A store's own locks are not shared, since each process opens the store anew. Two of Python's are: the lock of a module
that is being imported, and before 3.12 that of each `cached_property`. Every command imports this module, so it loads
next to nothing that a command would not.
"""

import _thread
import concurrent.futures.thread  # noqa: F401 (see `protect_children`)
import functools
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_LONGEST_WAIT = 60.0  # a framework's import takes tens of seconds on a slow disk
_IMPORTLIB = sys.modules["_frozen_importlib"]

_imports_before: dict[int, set[str]] = {}  # by forking thread: the imports in progress that are not ours to undo


def protect_children() -> None:
    """Register the fork hooks.

    Thread pools and logging must be imported first. They have fork hooks too, and if they were imported while a fork
    waits, their `after` hooks would run without their `before` hooks.
    """
    os.register_at_fork(before=_wait_for_imports, after_in_parent=_forget_imports, after_in_child=_release_locks)


def _wait_for_imports() -> None:
    """Lets the imports that ckptfs began on other threads finish: an extension module cannot be imported twice."""
    deadline, own = time.monotonic() + _LONGEST_WAIT, _thread.get_ident()
    while True:
        _imports_before[own] = set(_IMPORTLIB._module_locks)
        others = (frame for thread, frame in sys._current_frames().items() if thread != own)
        if not any(map(_is_importing, others)) or time.monotonic() > deadline:
            return
        time.sleep(0.005)


def _is_importing(frame: "FrameType | None") -> bool:
    """Whether this stack is importing ckptfs, or something that ckptfs asked for."""
    in_import = False
    while frame:
        in_import = in_import or frame.f_globals is vars(_IMPORTLIB) or frame.f_code.co_name == "<module>"
        if in_import and _is_ours(frame.f_globals.get("__name__", "")):
            return True
        frame = frame.f_back
    return False


def _forget_imports() -> None:
    _imports_before.pop(_thread.get_ident(), None)


def _release_locks() -> None:
    # An import that began in the instant between the wait and the fork is undone, so that the child can do it again.
    for name in set(_IMPORTLIB._module_locks) - _imports_before[_thread.get_ident()]:
        _IMPORTLIB._module_locks.pop(name, None)
        if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
            for partial in [each for each in sys.modules if f"{each}.".startswith(f"{name}.")]:
                del sys.modules[partial]
    _imports_before.clear()
    if sys.version_info < (3, 12):
        _renew_property_locks()


def _renew_property_locks() -> None:
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if _is_ours(name) else ():
            for attribute in vars(value).values() if isinstance(value, type) else ():
                if isinstance(attribute, functools.cached_property):
                    vars(attribute)["lock"] = _thread.RLock()


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "ckptfs"
