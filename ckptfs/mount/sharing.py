"""Who may use a mount, and whose its files are."""

import os
import stat
from dataclasses import dataclass


@dataclass(frozen=True)
class Sharing:
    """The options --allow-other, --uid and --gid.

    With an owner or a group, the kernel admits every user and checks modes. With `everyone` alone, it checks none.
    """

    everyone: bool = False
    uid: int | None = None
    gid: int | None = None

    @property
    def by_modes(self) -> bool:
        return self.uid is not None or self.gid is not None

    @property
    def owner(self) -> tuple[int, int]:
        return os.getuid() if self.uid is None else self.uid, os.getgid() if self.gid is None else self.gid

    @property
    def mount_options(self) -> set[str]:
        if not self.by_modes:
            return {"allow_other" if self.everyone else "default_permissions"}
        is_private = self.gid is None and self.uid == os.getuid()
        return {"default_permissions"} if is_private and not self.everyone else {"default_permissions", "allow_other"}

    def top_mode(self, mode: int, derived: bool) -> int:
        """The mode of a directory in the root. models/ shows the tensors of any file, so it is closed to others."""
        if self.by_modes and derived:
            mode &= ~(stat.S_IRWXG | stat.S_IRWXO)
        return mode if self.gid is None else _with_group(mode)

    def new_mode(self, mode: int, creator: int) -> int:
        """The mode of a new file. A member of the group does not own it, so the group gets the owner's rights."""
        return mode if self.gid is None or creator == self.owner[0] else _with_group(mode)


def _with_group(mode: int) -> int:
    return mode | (mode & stat.S_IRWXU) >> 3
