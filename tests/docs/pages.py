"""The manual's pages, taken apart."""

import re
from dataclasses import dataclass

from markdown_it import MarkdownIt

from tests.servers import REPOSITORY

MANUAL = sorted(f"docs/{path.name}" for path in (REPOSITORY / "docs").glob("*.md"))
assert MANUAL, "docs/ has no pages"
PAGES = ["README.md", "CHANGELOG.md", *MANUAL]


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    @property
    def file(self):
        """The name in a first line such as `# train.py`."""
        match = re.match(r"# (\w+\.\w+)", self.text)
        return match and match[1]

    def execute(self, **names):
        """Runs Python with the names that the page takes for granted, and returns all names."""
        exec(compile("\n" * self.line + self.text, REPOSITORY / self.page, "exec"), names)
        return names


def text_of(page):
    return (REPOSITORY / page).read_text()


def tokens(page):
    return MarkdownIt().enable("table").parse(text_of(page))


def blocks(page):
    return [Block(page, token.map[0] + 1, token.info, token.content) for token in tokens(page) if token.type == "fence"]


def block(page, words):
    """The first block that has these words."""
    found = [each for each in blocks(page) if words in each.text]
    assert found, f"no block of {page} has {words!r}"
    return found[0]


def inline(page, kind):
    return [child for token in tokens(page) for child in token.children or () if child.type == kind]
