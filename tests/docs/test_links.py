import itertools
import re
from urllib.parse import urlsplit

import pytest

from tests.docs.pages import MANUAL, PAGES, inline, text_of, tokens
from tests.servers import REPOSITORY


def anchors(page):
    headings = [text.content for start, text in itertools.pairwise(tokens(page)) if start.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(file, anchor):
    return file.exists() and (not anchor or anchor in anchors(file))


def links(page):
    """The file and the anchor of each relative link."""
    urls = [urlsplit(link.attrs["href"]) for link in inline(page, "link_open")]
    here = REPOSITORY / page
    return [((here.parent / (url.path or here.name)).resolve(), url.fragment) for url in urls if not url.scheme]


def linked_headings(page):
    return [anchor for _, anchor in links(page) if anchor]


def source_files(page):
    packages = {file.parent.name for file in REPOSITORY.glob("ckptfs/*/__init__.py")}
    rooms = "|".join([*packages, "tree", "ckptfs", "examples", "scripts", "tests"])
    return re.findall(rf"(?<![\w/])(?:{rooms})/[\w/]+\.(?:py|sh)\b", text_of(page))


@pytest.mark.parametrize("extract", [links, linked_headings, source_files])
def test_references_are_found_in_the_manual(extract):
    assert any(map(extract, MANUAL))


@pytest.mark.parametrize("page", PAGES)
def test_every_relative_link_leads_to_a_file_and_a_heading(page):
    broken = [(file, anchor) for file, anchor in links(page) if not leads_somewhere(file, anchor)]
    assert not broken


def test_every_page_is_in_the_readme():
    assert {(REPOSITORY / page).resolve() for page in MANUAL} <= {file for file, _ in links("README.md")}


@pytest.mark.parametrize("page", PAGES)
def test_every_source_file_that_is_named_exists(page):
    named = source_files(page)
    assert not [name for name in named if not ((REPOSITORY / name).exists() or (REPOSITORY / "ckptfs" / name).exists())]


def test_every_page_that_the_programs_name_exists():
    files = [*REPOSITORY.glob("ckptfs/**/*.py"), *REPOSITORY.glob("scripts/*.*"), *REPOSITORY.glob("systemd/*.*")]
    named = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named
    assert named <= set(MANUAL)
