"""The background daemon's mount.log."""

import shutil
import stat

from tests.servers import wait_until


def test_the_log_comes_back_after_its_directory_is_removed_and_misses_no_line(mount, proxy):
    here = mount("--deadline", "1s", endpoint=proxy.endpoint, expect=["as it was last seen"])
    for _ in range(2):
        shutil.rmtree(here.cache)
        proxy.fault = lambda request: "403"
        wait_until(lambda: "as it was last seen" in here.log)
        proxy.recover()
        wait_until(lambda: "the store answers again" in here.log)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (here.cache, here.cache / "mount.log")] == [0o700, 0o600]
    here.unmount()
