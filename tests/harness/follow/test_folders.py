"""The ranks of a job come to one folder, whichever commands started them, and other jobs to others."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.follow import folders
from harness.follow_settings import Settings
from harness.rank_info import RankInfo
from tests.harness.jobs import environment


@pytest.fixture
def join(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", environment())

    def join(rank, size=2, port=1, suffix="now"):
        settings = Settings(str(tmp_path), "train", suffix, suffix)
        folder = folders.join(settings, RankInfo(rank, size), f"tcp://node01:{port}", age_s=1.0)
        (folder / f"rank{rank}.jsonl").touch()
        return folder.name

    return join


def test_two_jobs_that_start_at_once_from_many_commands(join, tmp_path):
    with ThreadPoolExecutor(16) as pool:
        names = list(pool.map(lambda n: join(n // 2, 32, port=1 + n % 2, suffix=f"at{n % 3}"), range(64)))
    assert len(set(names[::2])) == len(set(names[1::2])) == 1 and names[0] != names[1]
    assert {path.name for path in tmp_path.iterdir()} == set(names)


def test_jobs_in_turn_at_one_address(join):
    assert [join(0), join(1), join(1), join(0), join(0, size=1)] == [
        *["train-now"] * 2,
        *["train-now-2"] * 2,
        "train-now-3",
    ]


def test_a_job_that_died_before_all_its_ranks_came_is_not_joined(join, tmp_path):
    join(0, suffix="before")
    for path in tmp_path.rglob("*"):
        os.utime(path, (1e9, 1e9))
    assert [join(1), join(0)] == ["train-now"] * 2


def test_a_requeued_job_continues_its_run_and_a_further_script_does_not(join):
    os.environ["SLURM_JOB_ID"] = "7"
    before = join(0, size=1)
    os.environ["SLURM_RESTART_COUNT"] = "1"
    assert [before, join(0, size=1), join(0, size=1)] == ["train-7", "train-7", "train-7-2"]
