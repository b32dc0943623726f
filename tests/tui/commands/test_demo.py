"""The recorded runs show what `dmon demo` says that they do."""

import re

import pytest

import sample_logs
from dmon.catalog import Query
from dmon.live import Monitor, ReplayOptions
from tests.logs import GIB, snapshot
from tests.tui.driving import Driver, driven
from tui.screen.app import DmonApp

# The state, the diagnosis's cause and rank, and each alert's kind and rank.
VERDICTS = {
    "healthy": ("finished", None, []),
    "straggler": ("finished", None, [("straggler", 3)]),
    "slow": ("finished", None, [("slowdown", None)]),
    "hang": ("hung", ("hang", 2), []),
    "crash": ("failed", ("gpu_oom", 1), [("vram_growth", 1), ("vram_high", 1)]),
    "oom": ("failed", ("gpu_oom", 2), []),
    "nan": ("failed", ("nan_loss", 2), [("nan_loss", 2)]),
    "restart": ("finished", None, []),
}


@pytest.mark.parametrize("name", sample_logs.SCENARIOS)
def test_a_recording_has_its_verdict_and_every_gpus_readings(name):
    run = snapshot(sample_logs.FOLDER / name)
    diagnosis = run.diagnosis and (run.diagnosis.cause, run.diagnosis.rank)
    assert (run.state, diagnosis, [(alert.kind, alert.rank) for alert in run.alerts]) == VERDICTS[name]
    assert run.attempts == 1 + (name == "restart")
    for rank in snapshot(sample_logs.FOLDER / name, at=18).ranks:
        assert 40 * GIB < rank.vram_bytes < rank.gpu.used_bytes < rank.gpu.total_bytes
        assert rank.gpu.util_pct > 50


def test_the_leak_is_measured_at_its_true_rate_though_another_gpu_was_fuller_at_first():
    rate = re.search(r"by (\d+) MiB a step", snapshot(sample_logs.FOLDER / "crash").alerts[0].message)
    assert int(rate[1]) == pytest.approx(0.1 * 1024, rel=0.03)


def test_the_slowdown_names_the_stray_line():
    assert "more in weight_histogram (faults.py:" in snapshot(sample_logs.FOLDER / "slow").alerts[0].message


def test_the_recordings_name_no_folder_or_host_of_the_machine_that_made_them():
    text = "".join(path.read_text() for path in sample_logs.FOLDER.glob("*/*[0-9].*[lt]"))
    assert set(re.findall(r'"host":"([^"]*)"', text)) == {"node01"}
    # The second is where torch's wheel was built, which its C++ errors name.
    assert set(re.findall(r"(?<![\w/:.\]])/\w+/\w+", text)) <= {"/usr/lib", "/__w/pytorch"}
    assert "tests/" not in text


def test_the_help_and_the_report_say_that_the_gpus_are_simulated(dmon):
    assert "simulated GPUs" in dmon("demo", "--help").out
    assert "simulated GPUs" in dmon("demo", "hang").out


@driven
async def test_the_screen_says_so_too_and_shows_each_gpu_at_80_by_24():
    monitor = Monitor(Query((sample_logs.FOLDER / "straggler",)), ReplayOptions(at_step=200))
    app = DmonApp(monitor, label=sample_logs.LABEL)
    async with app.run_test(size=(80, 24)) as pilot:
        screen = Driver(app, pilot)
        await screen.sees("RUNNING   simulated GPUs")
        assert len(re.findall(r"\d\d\.\d/80\.0 GiB ━+─+ +\d+%", screen.text)) == 4
