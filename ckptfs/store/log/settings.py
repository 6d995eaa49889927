"""The settings that belong to a store. They are kept in its log, so that every machine goes by the same ones."""

from collections.abc import Mapping

Value = float | str
Settings = Mapping[str, Value]

GRACE = "grace"
STEPS = "steps."  # followed by a model's name
DEFAULT_GRACE = 86400.0  # a mistake at night is found in the morning


def grace_of(settings: Settings) -> float:
    """For how many seconds a deleted or replaced file can be restored."""
    return float(settings.get(GRACE, DEFAULT_GRACE))


def step_patterns(settings: Settings) -> dict[str, str]:
    """By model, the pattern of its steps' names."""
    return {key.removeprefix(STEPS): str(value) for key, value in settings.items() if key.startswith(STEPS)}
