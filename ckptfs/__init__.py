"""A filesystem over an object store that understands ML checkpoints."""

from ckptfs.system.forking import protect_children

TYPE_CHECKING = False  # every command imports this module, so it does without `typing`
if TYPE_CHECKING:
    from ckptfs.api.checkpointer import Checkpointer as Checkpointer
    from ckptfs.api.generators import Generators as Generators
    from ckptfs.api.keras_callback import KerasCallback as KerasCallback
    from ckptfs.api.run import Run as Run
    from ckptfs.api.run import open as open
    from ckptfs.api.tables.table import Table as Table
    from ckptfs.errors import CkptfsError as CkptfsError

_MODULES = {
    "open": "api.run",
    "Run": "api.run",
    "Checkpointer": "api.checkpointer",
    "Generators": "api.generators",
    "KerasCallback": "api.keras_callback",
    "Table": "api.tables.table",
    "CkptfsError": "errors",
}

protect_children()


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'ckptfs' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(f"ckptfs.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_MODULES)
