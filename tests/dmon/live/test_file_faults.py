"""A live monitor outlasts each fault, and ends with the same readings as a fresh read of the files."""

import ctypes
import errno
import json
import os
import shutil
import time
from contextlib import contextmanager

import pytest

from tests import logs


class Log:
    """One file of a job, which can be written on or written anew."""

    def __init__(self, folder, kind):
        self.kind, self.began = kind, time.time() - 30
        self.path = folder / ("rank0.jsonl" if kind == "harness" else "train.log")
        folder.mkdir(parents=True)

    def opening(self):
        start = json.dumps(logs.start(0, 1, self.began)) if self.kind == "harness" else "Starting to train"
        return f"{start}\n".encode()

    def steps(self, first, last, level=3):
        def line(step):
            loss = level + step % 7 / 100
            if self.kind == "text":
                return f"step {step} | loss {loss:.4f} | lr 3e-4\n"
            return (
                json.dumps(logs.record("step", self.began + step / 10, step=step, loss=loss, step_s=0.1))
                + "\n"
            )

        return "".join(map(line, range(first, last + 1))).encode()

    def append(self, data):
        with self.path.open("ab") as file:
            file.write(data)


@pytest.fixture(params=["harness", "text"])
def log(request, tmp_path):
    log = Log(tmp_path / "logs" / "run", request.param)
    log.append(log.opening() + log.steps(1, 40))
    return log


@pytest.fixture
def live(log, watch):
    live = watch(log.path.parents[1])
    live.catches_up(40)
    return live


@contextmanager
def failing(calls, under, code):
    """The system's answer for every path under this one."""

    def refusing(real):
        def call(path, *arguments, **options):
            name = os.path.realpath(f"/proc/self/fd/{path}") if real.__name__ == "pread" else str(path)
            if name.startswith(str(under)):
                raise OSError(code, os.strerror(code), name)
            return real(path, *arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in calls:
            patch.setattr(os, name, refusing(getattr(os, name)))
        yield


def test_a_file_that_is_truncated_and_grows_again(log, live):
    os.truncate(log.path, len(log.opening() + log.steps(1, 10)))
    live.catches_up(10)
    log.append(log.steps(11, 60, level=4))
    live.catches_up(60)


def test_a_file_that_is_emptied_and_longer_by_the_next_poll(log, live):
    log.path.write_bytes(log.opening() + log.steps(1, 70, level=5))
    live.catches_up(70)


@pytest.mark.parametrize("rotate", [os.rename, shutil.copy], ids=["by renaming", "by copying"])
def test_a_rotated_file(log, live, rotate):
    rotate(log.path, f"{log.path}.1")
    log.path.write_bytes(log.steps(41, 60))
    log.append(log.steps(61, 70))
    live.until(lambda update: update.run.step == 70)
    live.catches_up(70)


def test_a_file_replaced_by_one_with_the_same_end(log, live, tmp_path):
    (other := tmp_path / "other").write_bytes(log.opening() + log.steps(1, 10, level=4) + log.steps(11, 40))
    other.replace(log.path)
    live.catches_up(40)


def test_a_file_that_is_deleted_and_comes_back(log, live):
    log.path.unlink()
    live.until_it_says("is gone")
    assert live.update.run.step == 40
    log.append(log.opening() + log.steps(1, 50, level=4))
    live.catches_up(50)


def test_a_file_that_a_fifo_replaces_for_a_while(log, live):
    log.path.unlink()
    os.mkfifo(log.path)
    live.until_it_says("is gone")
    log.path.unlink()
    log.append(log.opening() + log.steps(1, 50))
    live.catches_up(50)


def test_a_renamed_run_is_followed_under_its_new_name(log, live):
    log.path = log.path.parent.rename(log.path.parent.with_name("renamed")) / log.path.name
    log.append(log.steps(41, 50))
    live.catches_up(50)


def test_the_watched_folder_renamed_and_back(log, live):
    away = live.path.rename(live.path.with_name("away"))
    live.until_it_says("is gone")
    away.rename(live.path)
    log.append(log.steps(41, 50))
    live.catches_up(50)


def test_the_watched_folder_becomes_a_symlink_loop(log, live):
    away = live.path.rename(live.path.with_name("away"))
    live.path.symlink_to(live.path)
    live.until_it_says(os.strerror(errno.ELOOP))
    live.path.unlink()
    away.rename(live.path)
    log.append(log.steps(41, 50))
    live.catches_up(50)


def test_a_writer_killed_in_mid_line_and_restarted(log, live):
    log.append(log.steps(41, 42)[:-20])
    live.until(lambda update: update.run.step == 41)
    log.append(b"\n" + log.opening() + log.steps(31, 60, level=4))
    live.catches_up(60)
    assert live.update.run.attempts == 2


@pytest.mark.parametrize("at_the_end", [True, False], ids=["at the end", "in the middle"])
def test_nul_bytes_that_later_become_data(log, live, at_the_end):
    offset, late = log.path.stat().st_size + len(log.steps(41, 45)), log.steps(46, 50)
    log.append(log.steps(41, 45) + bytes(len(late)) + (b"" if at_the_end else log.steps(51, 60)))
    live.until(lambda update: update.run.step == (45 if at_the_end else 60))
    with log.path.open("r+b") as file:
        file.seek(offset)
        file.write(late)
    live.catches_up(last := 50 if at_the_end else 60)
    assert len(live.update.run.loss) == last


FAULTS = {
    "unreadable": (["open"], errno.EACCES),
    "EIO": (["pread"], errno.EIO),
    "ESTALE": (["open", "stat", "scandir"], errno.ESTALE),
}


@pytest.mark.parametrize("calls, code", FAULTS.values(), ids=FAULTS)
def test_a_failing_file_system_is_reported_and_reading_resumes_after_it(log, live, calls, code):
    with failing(calls, live.path, code):
        live.until_it_says(os.strerror(code))
        # Only now: a read that was under way when the fault began could still have got these steps.
        log.append(log.steps(41, 50))
        # The next update comes half a second later, by when the folder has been listed again.
        seen = live.update
        live.until(lambda update: update is not seen)
        assert live.update.run.step == 40
    live.catches_up(50)


@pytest.mark.parametrize("calls, code", FAULTS.values(), ids=FAULTS)
def test_a_run_that_cannot_be_read_at_first_opens_once_it_can(log, watch, calls, code):
    with failing(calls, log.path.parents[1], code):
        live = watch(log.path.parents[1])
        live.until_it_says(os.strerror(code))
    live.until(lambda update: update.run)
    live.catches_up(40)
    assert live.update.run.name == logs.snapshot(live.path).name


@pytest.mark.parametrize(
    "call, code",
    [("inotify_add_watch", 0), ("inotify_add_watch", errno.ENOSPC), ("inotify_init", errno.EMFILE)],
    ids=["no events", "no more watches", "no more instances"],
)
def test_polling_finds_new_steps_and_files_without_inotify(tmp_path, watch, monkeypatch, call, code):
    inotify = pytest.importorskip("watchdog.observers.inotify_c")
    asked = []

    def answer(*arguments):
        asked.append(arguments)
        ctypes.set_errno(code)
        return -1 if code else 1

    monkeypatch.setattr(inotify, call, answer)
    logs.write_run(tmp_path / "run", ranks=1, steps=20, end=None)
    live = watch(tmp_path)
    live.catches_up(20)
    live.until(lambda _: asked)
    logs.write_run(tmp_path / "run", ranks=2, first=21, steps=30, began=logs.T0 + 100, end=None)
    live.catches_up(30)
    assert len(live.update.run.ranks) == 2


def test_a_trainers_state_in_the_runs_folder_never_takes_the_runs_place(tmp_path, watch):
    state = {"log_history": [{"step": 1, "loss": 9.0}, {"step": 2, "loss": 8.0}]}
    (tmp_path / "trainer_state.json").write_text(json.dumps(state))
    logs.write_run(tmp_path, steps=20, end=None)
    live = watch(tmp_path)
    live.catches_up(20)
    logs.write_run(tmp_path, first=21, steps=30, began=logs.T0 + 100, end=None)
    (tmp_path / "trainer_state.json").touch()
    live.catches_up(30)
