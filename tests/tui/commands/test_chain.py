# ruff: noqa: F811
import csv
import json

import pytest

from dmon.model.timeline import LATEST, moment_at_step
from dmon.output.files import output_files_at
from tests import logs
from tests.commands import dmon  # noqa: F401
from tests.experiments import CRASH, TIME_LIMIT, lines, write


@pytest.fixture(autouse=True)
def chain(tmp_path):
    first = lines(5, 150, 0) + "saved checkpoint ckpt/step150\n" + lines(155, 170, 150) + TIME_LIMIT
    write(tmp_path, {"slurm-1.out": first, "slurm-2.out": lines(155, 200, 1000) + CRASH}, logs.T0)


def runs(dmon, *arguments):
    return json.loads(dmon(*arguments, "--json").out)["runs"]


def test_status_says_what_was_joined_and_why(dmon):
    (run,) = runs(dmon, "status", ".")
    assert (run["name"], run["state"], run["job_id"], run["notices"]) == ("slurm-1.out+", "failed", "2", [])
    assert (run["attempts"], run["steps_lost"], run["checkpoint"]["step"]) == (2, 20, 150)
    assert run["goodput"] == pytest.approx((145 + 45) / 1045)
    assert [(part["name"], part["job_id"]) for part in run["parts"]] == [
        ("slurm-1.out", "1"),
        ("slurm-2.out", "2"),
    ]
    assert "begins at step 155" in (why := run["parts"][1]["evidence"])
    assert why in dmon("status", ".").out


def test_each_part_is_picked_as_if_it_were_alone(dmon):
    for job in (1, 2):
        (alone,) = runs(dmon, "status", f"slurm-{job}.out")
        assert (alone["attempts"], alone["parts"]) == (1, [])
        for option in (("--job", job), ("--run", f"slurm-{job}.out"), ("--run", f"slurm-{job}")):
            (picked,) = runs(dmon, "status", ".", *option)
            assert picked | {"quiet_s": 0} == alone | {"quiet_s": 0}
    assert runs(dmon, "status", ".", "--run", "slurm-1.out+")[0]["attempts"] == 2


@pytest.mark.parametrize("command", ["compare", "status"])
def test_files_that_are_named_stay_apart(dmon, command):
    assert len(runs(dmon, command, "slurm-1.out", "slurm-2.out")) == 2


def test_export_keeps_the_lost_steps_under_their_own_attempt(dmon):
    rows = list(csv.DictReader(dmon("export", ".").out.splitlines()))
    assert [row["attempt"] for row in rows if row["step"] == "160"] == ["0", "1"]
    assert len(dmon("export", ".", "--wide").out.splitlines()) == 1 + 40


def test_wait_judges_the_last_job_or_else_its_own(dmon, monkeypatch):
    assert "KeyError" in dmon("wait", ".", "--timeout", 30).out
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert "time limit" in dmon("wait", ".", "--timeout", 30).out


def test_the_output_is_that_of_the_job_at_the_moment(dmon, tmp_path):
    run = logs.observe(tmp_path).run
    shown = [
        [(file.path.name, file.is_earlier) for file in output_files_at(run, moment)]
        for moment in (LATEST, moment_at_step(run, 100))
    ]
    assert shown == [[("slurm-2.out", False), ("slurm-1.out", True)], [("slurm-1.out", False)]]
    assert "CANCELLED" not in dmon("tail", ".", "-n", 99).out


def test_a_list_of_runs_explains_its_mark(dmon, tmp_path):
    write(tmp_path, {"other.log": lines(5, 50)})
    assert "A name with + is" in dmon("status", ".").out
