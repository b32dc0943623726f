"""Tests that are marked `slow` run only with --all, and every test starts from the same process state."""

import os
import signal
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def own_environment():
    """Importing DeepSpeed or Lightning sets variables that change how torch counts GPUs in later jobs."""
    with mock.patch.dict(os.environ):
        yield


def pytest_configure():
    """`nohup` and a script's `&` ignore these signals. A child inherits that, but not a handler."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
