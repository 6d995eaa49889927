"""A mount keeps the version of a file that it showed before the upload. All that is done with it later must work."""

import os
import random

from tests.storing import read_all

DATA = random.Random(0).randbytes(300_000)


def test_links_and_edits_of_a_file_that_stays_open_after_its_save_survive_a_crash(mount, proxy, connect):
    here = mount("--write-back", endpoint=proxy.endpoint)
    with open(here.runs / "file", "w+b", buffering=0) as file:
        file.write(DATA)
        os.fsync(file.fileno())
    with open(here.runs / "file", "rb") as held:
        os.link(here.runs / "file", here.runs / "stored link")
        here.flush()
        assert held.read() == DATA
        proxy.fault = lambda request: "503" if request.kind == "PUT log" else None
        os.link(here.runs / "file", here.runs / "queued link")
        with open(here.runs / "file", "r+b") as file:
            file.write(b"edit")
    here.kill()
    proxy.recover()
    here.start().flush()
    assert read_all(connect()) == {"stored link": DATA, "queued link": DATA, "file": b"edit" + DATA[4:]}
