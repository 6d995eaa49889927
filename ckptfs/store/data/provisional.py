"""Versions of files that a mount shows before their chunks are uploaded."""

import weakref

from msgspec.structs import replace

from ckptfs.store.log.edits import Edit, Put
from ckptfs.store.log.entries import Content, File


class ProvisionalContent(Content, frozen=True, gc=True, weakref=True):
    """A version whose id, size and format are known, and whose pieces are not."""


class ProvisionalVersions:
    """Maps each provisional version to what was uploaded for it, for as long as anything holds the former.

    Open files, drafts and queued copies keep the version that they found, long after its commit. So code that needs
    the pieces of a version that may come from a mount's own tree calls `resolve` first.
    """

    def __init__(self) -> None:
        self._uploaded = weakref.WeakKeyDictionary[Content, Content]()

    def fill(self, provisional: ProvisionalContent, uploaded: Content) -> None:
        self._uploaded[provisional] = uploaded

    def resolve(self, content: Content) -> Content:
        """Return the version that was uploaded for a provisional one, or else `content` itself."""
        return self._uploaded.get(content, content) if isinstance(content, ProvisionalContent) else content

    def resolve_edit(self, edit: Edit) -> Edit:
        """Return `edit`, with the file that it puts resolved."""
        if (
            isinstance(edit, Put)
            and isinstance(file := edit.entry, File)
            and isinstance(file.content, ProvisionalContent)
        ):
            return replace(edit, entry=replace(file, content=self.resolve(file.content)))
        return edit
