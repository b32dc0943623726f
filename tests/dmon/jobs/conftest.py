import json

import pytest

from dmon.slurm import commands
from tests.commands import dmon  # noqa: F401
from tests.dmon.jobs.stand_ins import StandIns
from tests.screens import TIMEOUT_S
from tui.commands import _arguments


@pytest.fixture
def cluster(dmon, tmp_path, monkeypatch):  # noqa: F811
    # On a loaded machine, even a stand-in is slow.
    monkeypatch.setattr(_arguments, "FIRST_ANSWER_S", TIMEOUT_S)
    monkeypatch.setattr(commands, "TIMEOUT_S", TIMEOUT_S)
    commands.release.cache_clear()
    yield StandIns(tmp_path)
    commands.release.cache_clear()


@pytest.fixture
def listed(dmon):  # noqa: F811
    """Gives the jobs of `dmon jobs --json` by id, in their order."""
    return lambda *more: {job["job_id"]: job for job in json.loads(dmon("jobs", "--json", *more).out)["jobs"]}
