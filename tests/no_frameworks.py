"""A pytest plugin for scripts/test_versions.sh: a test that fails for want of a framework counts as skipped."""

import re

import pytest

_WANTED = re.compile(r"No module named '(accelerate|keras|lightning|tensorboard|tensorflow|torch|transformers)\b")


def _skipped_without_framework(report):
    if report.failed and (wanted := _WANTED.search(report.longreprtext + report.capstderr)):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs {wanted[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skipped_without_framework((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skipped_without_framework((yield))
