"""The ranks that save or load together. A process that is alone has no team, and imports no torch."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ckptfs.api.torch.messages import Team as Team


def join(world: int, deadline: float) -> "AbstractContextManager[Team | None]":
    if world == 1:
        return nullcontext()
    from ckptfs.api.torch import messages

    return messages.Team(deadline)


def together(team: "Team | None", what: str = "save") -> AbstractContextManager[None]:
    """Wait for all ranks at the end of the block, and fail on each if it failed on one."""
    return team.main.together(what) if team else nullcontext()
