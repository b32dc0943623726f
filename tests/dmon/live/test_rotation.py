import shutil

import pytest

from tests import logs
from tests.commands import steps_text

CRASH = 'Traceback (most recent call last):\n  File "t.py", line 3, in <module>\nKeyError: 1\n'


@pytest.mark.parametrize("name", ["job.log.1", "job.log.2031-05-06_07"])
def test_the_monitor_stays_on_a_log_whose_next_file_comes_late(watch, tmp_path, name):
    (log := tmp_path / "job.log").write_text(steps_text(1, 10))
    live = watch(tmp_path)
    live.catches_up(10)
    with log.open("a") as still_open:
        log.rename(tmp_path / name)
        still_open.write(steps_text(11, 12))
    live.catches_up(12)
    log.write_text(steps_text(13, 20))
    live.catches_up(20)
    assert (len(live.update.run.loss), live.update.run.attempts, live.update.message) == (20, 1, None)


def test_a_copy_before_the_truncation_leaves_no_restart(watch, tmp_path):
    (log := tmp_path / "job.log").write_text(steps_text(1, 10))
    live = watch(tmp_path)
    shutil.copy(log, tmp_path / "job.log.1")
    live.catches_up(10)
    log.write_text(steps_text(11, 30))
    live.catches_up(30)
    assert (len(live.update.run.loss), live.update.run.attempts) == (30, 1)


@pytest.mark.parametrize(
    ("files", "step", "attempts"),
    [
        ([steps_text(1, 30) + steps_text(11, 15), "saving\n", steps_text(16, 20)], 20, 2),
        ([steps_text(1, 50) + CRASH, steps_text(1, 5)], 5, 2),
    ],
    ids=["resumed before the rotation", "rotated at a restart"],
)
def test_a_rotated_logs_files_share_their_attempts(tmp_path, files, step, attempts):
    for age, text in enumerate(reversed(files)):
        (tmp_path / f"job.log{f'.{age}' if age else ''}").write_text(text)
    run = logs.snapshot(tmp_path)
    assert (run.step, len(run.loss), run.attempts, run.diagnosis) == (step, step, attempts, None)
