"""One object for all the random generators that a job draws from."""

import logging
import random
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckptfs.api.object_kinds import state_accessors
from ckptfs.api.state.frameworks import is_a, ranks
from ckptfs.api.state.load_plan import missing
from ckptfs.errors import UsageError

log = logging.getLogger(__name__)

# These hold a global generator that is made at its first use. Asking for it in public would make it, and Keras would
# draw from Python's generator to do so.
_TENSORFLOW, _KERAS = "tensorflow.python.ops.stateful_random_ops", "keras.src.random.seed_generator"
_KERAS_ATTRIBUTE = "global_seed_generator"


class Generators:
    """The global generators of Python, NumPy, torch and its accelerators, TensorFlow and Keras, and any that are given.

    Save and load it like a model: `Checkpointer(run, model=model, rng=ckptfs.Generators())`. It imports no library
    and initialises no device. At another world size a load leaves all generators as the job has seeded them, since
    ranks that shared one rank's state would all draw the same numbers.
    """

    def __init__(self, *generators: Any, **named: Any) -> None:
        self._given = {**{str(position): each for position, each in enumerate(generators)}, **named}
        self._deferred: dict[str, Any] = {}  # loaded for accelerators that have not been initialised since
        for each in self._given.values():
            if not _is_generator(each):
                raise UsageError(f"a {type(each).__name__} is no random generator: save it as an object of its own")

    def state_dict(self) -> dict[str, Any]:
        """Return the state as plain values, so that it adds no tensors to a step."""
        state = {"ranks": list(ranks()), "python": _state(random), "numpy": _state(np.random)}
        if torch := sys.modules.get("torch"):
            from ckptfs.api.torch import accelerators

            state |= {"torch": _state(torch.default_generator), "accelerators": self._deferred | accelerators.states()}
        if tensorflow := sys.modules.get(_TENSORFLOW):
            state["tensorflow"] = _state(tensorflow.global_generator)
        if keras := sys.modules.get(_KERAS):
            state["keras"] = _state(keras.global_state.get_global_attribute(_KERAS_ATTRIBUTE))
        return state | {"given": {name: _state(each) for name, each in self._given.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "ranks" not in state:
            raise UsageError("the checkpoint has something else than Generators under that name")
        if lacking := [f"generator {name}" for name in self._given if name not in state["given"]]:
            raise missing(lacking)
        if tuple(state["ranks"]) != ranks():
            message = "random generators are not restored: rank %d of %d saved them, and this is rank %d of %d"
            return log.warning(message, *state["ranks"], *ranks())
        if "keras" in state and (keras := sys.modules.get(_KERAS)):
            if state["keras"] is None:
                keras.global_state.set_global_attribute(_KERAS_ATTRIBUTE, None)
            else:
                _restore(keras.global_seed_generator(), state["keras"])
        if state.get("tensorflow") and (tensorflow := sys.modules.get(_TENSORFLOW)):
            if tensorflow.global_generator is None:
                tensorflow.set_global_generator(tensorflow.Generator.from_state(*state["tensorflow"]))
            _restore(tensorflow.global_generator, state["tensorflow"])
        if "torch" in state and (torch := sys.modules.get("torch")):
            from ckptfs.api.torch import accelerators

            _restore(torch.default_generator, state["torch"])
            self._deferred = accelerators.restore(state["accelerators"])
        _restore(random, state["python"])
        _restore(np.random, state["numpy"])
        for name, each in self._given.items():
            _restore(each, state["given"][name])


def _is_generator(value: Any) -> bool:
    return (
        isinstance(value, random.Random | np.random.Generator | np.random.RandomState)
        or value is random
        or value is np.random
        or is_a(value, "torch", "Generator")
        or is_a(value, "tensorflow", "random.Generator")
        or is_a(value, "keras", "random.SeedGenerator")
    )


def _state(generator: Any) -> Any:
    if generator is None:
        return None
    if accessors := state_accessors(generator):
        return _plain(accessors[0]())
    numbers = generator.state.numpy().tolist()
    return [numbers, int(generator.algorithm)] if is_a(generator, "tensorflow", "random.Generator") else numbers


def _restore(generator: Any, state: Any) -> None:
    if is_a(generator, "torch", "Generator"):
        from ckptfs.api.torch import accelerators

        generator.set_state(accelerators.as_tensor(state))
    elif accessors := state_accessors(generator):
        accessors[1](state)
    elif is_a(generator, "tensorflow", "random.Generator"):
        generator.reset(state[0])
    else:
        generator.state.assign(np.array(state, generator.state.dtype))


def _plain(state: Any) -> Any:
    if is_a(state, "torch", "Tensor"):
        return bytes(state.tolist())
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    if isinstance(state, tuple):
        return tuple(map(_plain, state))
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state
