"""`dmon profile` on logs, and what it says where there is no profile."""

import json

import pytest

from dmon.profile.values import PHASES
from tests.commands import dmon, refused, steps_text  # noqa: F401
from tests.harness.conftest import train, warm_process  # noqa: F401
from tests.logs import write_run

SCRIPT = """
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    def wait_for_nothing():
        time.sleep(0.05)
    for step in range(30):
        model(X + RANK).square().mean().backward()
        optimizer.step()
        wait_for_nothing()
"""


def test_the_log_of_the_observer_gives_the_phases_and_the_lines(dmon, train):  # noqa: F811
    folder = train(SCRIPT).run_dir
    found = json.loads(dmon("profile", folder, "--json").out)
    assert (found["v"], found["source"], tuple(found["phases"])) == (1, "log", PHASES)
    assert sum(found["phases"].values()) == pytest.approx(1)
    assert "wait_for_nothing" in [line["function"] for line in found["lines"]]
    assert {"file", "line", "function", "share"} <= found["lines"][0].keys()
    assert json.loads(dmon("profile", folder, "--json", "--rank", 1).out)["lines_of_rank"] == 1
    assert "time.sleep(0.05)" in dmon("profile", folder, "--steps", "2-30").out
    assert refused(dmon("profile", folder, "--rank", 2), "no profile of rank 2", "ranks 0 to 1")
    assert refused(dmon("profile", folder, "--steps", "500-600"), "for steps 500 to 600", "to 30")


@pytest.mark.parametrize("path", ["train.log", "logs"], ids=["plain", "no profile records"])
def test_a_finished_run_without_a_profile_says_how_to_get_one(dmon, tmp_path, path):  # noqa: F811
    (tmp_path / "train.log").write_text(steps_text(1, 100))
    write_run(tmp_path / "logs/run")
    done = dmon("profile", path, "--json")
    found = json.loads(done.out)
    assert (done.code, found["phases"], found["lines"]) == (0, None, [])
    assert "dmon run" in " ".join(found["notes"]) and "dmon run" in dmon("profile", path).out
    assert refused(dmon("profile", path, "--steps", "1-5"), "--steps needs a log with profile records")


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["missing"], "does not exist"),
        (["notes.txt"], "dmon profile --pid"),
        (["notes.txt", "--pid", 1], "Leave out PATH"),
        (["--pid", 2**30], "no process"),
        (["--steps", "9-3"], "not a range of steps"),
        (["--steps", "9"], "not a range of steps"),
        (["--seconds", 0], "from 1 to"),
    ],
)
def test_wrong_usage_is_refused(dmon, tmp_path, arguments, phrase):  # noqa: F811
    (tmp_path / "notes.txt").write_text("Nothing trains here.\n")
    assert refused(dmon("profile", *arguments), phrase)


def test_a_folder_called_profile_still_opens(dmon, tmp_path):  # noqa: F811
    write_run(tmp_path / "profile/old-run")
    assert "loss" in dmon("profile").out
    assert json.loads(dmon("profile", "./profile", "--json").out)["lines"] == []
