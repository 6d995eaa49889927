import doctest
import re
from pathlib import Path

import pytest

from tests.docs.pages import blocks

VARYING = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d|[\d.]+%|\d+(\.\d+)?e-\d+|\d+\.\d+")  # times and measurements


def reads_as(printed, shown):
    printed, shown = (VARYING.sub("N", text) for text in (printed, shown))
    return doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)


@pytest.mark.timeout(400)
def test_the_tutorial_runs_on_a_bucket_and_prints_what_it_shows(shell, store, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    shell.replacements["$PWD/store"] = store
    tutorial = blocks("docs/tutorial.md")
    assert any(block.file for block in tutorial)
    assert {block.language for block in tutorial if not block.file} >= {"console", "python", "sh"}
    for block in tutorial:
        if block.file:
            Path(block.file).write_text(block.text)
        elif block.language == "python":
            block.execute()
        else:
            for printed, shown in shell.run(block):
                assert reads_as(printed, shown), f"the block at line {block.line} printed:\n{printed}"
    assert shell("ckptfs latest s3://bucket/prefix bert") == "runs/bert/checkpoint-40\n"
