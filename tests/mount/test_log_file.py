"""The background daemon's mount.log."""

import shutil
import stat

from tests.servers import wait_until


def says(mounted, text):
    (mounted.runs / "absent").exists()  # an idle mount seldom looks at its store
    return text in mounted.log


def test_the_log_comes_back_after_its_directory_is_removed_and_misses_no_line(mount, proxy):
    here = mount("--deadline", "1s", endpoint=proxy.endpoint, expect=["as it was last seen"])
    for _ in range(2):
        shutil.rmtree(here.cache)
        proxy.fault = lambda request: "403"
        wait_until(lambda: says(here, "as it was last seen"))
        proxy.recover()
        wait_until(lambda: says(here, "the store answers again"))
    assert [stat.S_IMODE(path.stat().st_mode) for path in (here.cache, here.cache / "mount.log")] == [0o700, 0o600]
    here.unmount()
