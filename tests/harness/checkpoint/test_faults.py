"""`harness.resume` loses no work to NaN, to a damaged file, to a bad disk, or to a rank that has ended."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

from harness.checkpoint import files
from tests.commands import dmon  # noqa: F401
from tests.harness.jobs import run
from tests.harness.resuming import assert_same_end, failures, folder_of, notes, saved_steps, with_checkpoints

RELEASE = Path(__file__).parents[1] / "release"
SOURCE = """
import harness, resource, signal
model = mlp(nn.BatchNorm1d(8, affine=False))
model.register_buffer("mask", torch.full((3,), -torch.inf))
model.register_buffer("unset", torch.full((3,), torch.nan))
model.register_buffer("table", torch.rand(50_000))
optimizer = torch.optim.AdamW(model.parameters(), 0.05)
state = harness.resume(model=model, optimizer=optimizer, every=2, keep=2)
def fill_disk(size=100_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, -1))
def preempt():
    os.kill(os.getpid(), signal.SIGUSR1)
for step in state.steps(int(os.environ.get("STEPS", 9))):
    fit(model, [DATA[torch.randint(48, (4,))]], 1, optimizer)
    exec(os.environ.get("DO", ""))
report(model)
"""
NAN = "model[0].weight.data[0, 0] = torch.nan"


def status(dmon, job):  # noqa: F811
    return json.loads(dmon("status", "--json", job.run_dir).out)["runs"][0]


def cut_short(path):
    os.truncate(path, 32768)


def make_hole(path):
    with zipfile.ZipFile(path) as archive, path.open("r+b") as file:
        file.seek(max(archive.infolist(), key=lambda entry: entry.file_size).header_offset + 256)
        file.write(bytes(2048))


@pytest.mark.parametrize(
    ("fault", "ranks", "reason"),
    [
        (NAN, 2, "model.0.weight is not finite"),
        ("model[3].bias.data[0] = torch.inf", 1, "is not finite"),
        ("model[1].running_mean[0] = torch.nan", 1, "model.1.running_mean holds NaN"),
    ],
)
def test_a_state_that_is_not_finite_replaces_no_checkpoint(train, fault, ranks, reason):
    job = train(SOURCE, ranks=ranks, env={"DO": f"if step == 5: {fault}"})
    assert saved_steps(job) == [2, 4]
    assert [(step, reason in error) for step, error in failures(job)] == [(6, True), (8, True)]


def test_a_moment_that_has_overflowed_beside_sound_weights_is_saved(train):
    job = train(SOURCE, ranks=1, env={"DO": "optimizer.state[model[0].bias]['exp_avg_sq'][0] = torch.inf"})
    assert (saved_steps(job), failures(job)) == ([6, 8], [])


def test_a_version_1_checkpoint_with_nan_in_its_weights_is_passed_over(train):
    whole = train(SOURCE, ranks=1)
    folder = with_checkpoints(whole, 6)
    content = files.read(folder_of(whole) / "step-00000008.pt")
    del content["finite"]
    content["parts"]["model"]["0.bias"] = torch.full((8,), torch.nan)
    torch.save(content, folder / "logs/run/checkpoints/step-00000008.pt")
    job = train(SOURCE, ranks=1, folder=folder)
    assert_same_end(job, whole, 6)
    assert (folder_of(job) / "step-00000008.nonfinite").exists()


@pytest.mark.parametrize(("damage", "ranks"), [(cut_short, 1), (make_hole, 2)])
def test_a_damaged_checkpoint_gives_way_to_the_one_before_but_never_to_a_fresh_start(train, damage, ranks):
    whole = train(SOURCE, ranks=ranks)
    folder, only = with_checkpoints(whole, 6, 8), with_checkpoints(whole, 8)
    for each in (folder, only):
        damage(each / "logs/run/checkpoints/step-00000008.pt")
    job = train(SOURCE, ranks=ranks, folder=folder)
    assert_same_end(job, whole, 6)
    assert "step-00000008.pt is damaged; going back to step-00000006.pt" in notes(job)
    assert (folder_of(job) / "step-00000008.damaged").exists()

    job = train(SOURCE, ranks=ranks, folder=only, check=False)
    assert (job.code, "Move them away" in job.output, job.column("step")) == (2, True, [])
    assert (folder_of(job) / "step-00000008.pt").exists()


def test_no_cut_and_no_hole_in_a_version_1_checkpoint_loads_as_other_values(tmp_path):
    original, path = RELEASE / "run/checkpoints/step-00000010.pt", tmp_path / "step-00000010.pt"
    data, expected = original.read_bytes(), files.to_bytes(files.read(original))
    assert files.is_intact(original)
    for start in range(0, len(data), 256):
        hole = data[:start] + bytes(len(data[start : start + 256])) + data[start + 256 :]
        for damaged in (data[:start], hole):
            path.write_bytes(damaged)
            assert not files.is_intact(path) or files.to_bytes(files.read(path)) == expected, start


@pytest.mark.slow
def test_a_version_1_checkpoint_of_two_ranks_goes_on_with_three(train, tmp_path):
    shutil.copytree(RELEASE / "run/checkpoints", tmp_path / "logs/run/checkpoints")
    job = train((RELEASE / "interrupted.py").read_text(), 2, ranks=3, folder=tmp_path)
    now = [json.loads(job.out(rank).rpartition("result")[2])["rows"] for rank in range(3)]
    assert job.column("step")[0] == 11
    # The second epoch began with each rank's ninth batch.
    assert {row for batches in now for rows in batches[8:] for row in rows} == set(range(32))


def test_checksums_are_written_though_the_script_has_turned_them_off(train):
    job = train(SOURCE, ranks=1, env={"DO": "torch.serialization.set_crc32_options(False)"})
    make_hole(folder_of(job) / "step-00000008.pt")
    assert [files.is_intact(path) for path in files.newest_first(folder_of(job))] == [False, True]


def test_a_checkpoint_of_a_later_format_is_refused_and_stays(train, tmp_path):
    (folder := tmp_path / "logs/run/checkpoints").mkdir(parents=True)
    torch.save({"v": 99}, folder / "step-00000002.pt")
    job = train(SOURCE, folder=tmp_path, check=False)
    assert (job.code, "Upgrade dmon" in job.output, os.listdir(folder)) == (2, True, ["step-00000002.pt"])  # noqa: PTH208


def test_a_failed_save_raises_the_alert_until_one_succeeds(train, dmon):  # noqa: F811
    job = train(SOURCE, env={"DO": "fill_disk(100_000 if 2 < step < 6 else -1)"})
    assert (failures(job), saved_steps(job)) == ([(4, "File too large"), (6, "File too large")], [2, 8])
    alerts = [(alert["kind"], alert["step"], alert["end_step"]) for alert in status(dmon, job)["alerts"]]
    assert alerts == [("checkpoint_failed", 4, 8)]


@pytest.mark.parametrize("flags", [[], ["--observe"]])
def test_a_scripts_own_save_that_fails_raises_the_alert(train, dmon, flags):  # noqa: F811
    source = """
import resource
fit(model := mlp(), DataLoader(DATA, 8))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, -1))
try:
    torch.save(torch.rand(50_000), "own.pt")
except (OSError, RuntimeError):
    print("raised")
"""
    job = train(source, ranks=1, flags=flags)
    assert "raised" in job.output and not job.records(0, "checkpoint")
    assert [alert["kind"] for alert in status(dmon, job)["alerts"]] == ["checkpoint_failed"]


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "code"), [("pass", 75), ("fill_disk()", 1), (NAN, 1)])
def test_only_a_job_that_has_saved_asks_to_be_started_again(train, dmon, tmp_path, fault, code):  # noqa: F811
    variables = {"DO": f"if step == 2: {fault}; RANK and preempt()", "STEPS": "999"}
    job = run(tmp_path, "--nproc", 2, train.script(tmp_path, SOURCE), env=variables, check=False)
    assert [job.code, *(job.records(rank, "end")[0]["exit_code"] for rank in (0, 1))] == [code] * 3
    found = status(dmon, job)
    assert found["diagnosis"]["planned"] is (code == 75)
    assert ("The last one saved is of step 2." in found["diagnosis"]["message"]) is (code == 1), found


@pytest.mark.slow
@pytest.mark.parametrize("own", ["", "torch.save(1, 'own.pt')"])
def test_a_long_fsync_is_no_hang(train, tmp_path, own):
    slow_disk = """
import threading
def fsync(fd):
    if threading.current_thread() is threading.main_thread():
        time.sleep(8)
os.fsync = fsync
"""
    script = train.script(tmp_path, slow_disk + SOURCE.replace("report(model)", ""))
    variables = {"STEPS": "2" if own else "3", "DO": f"if step == 1: {own or 'pass'}"}
    job = run(tmp_path, "--nproc", 2, "--hang-timeout", 4, script, env=variables)
    assert [record["step"] for record in job.records(0, "checkpoint")] == [2]


@pytest.mark.slow
def test_a_scripts_own_fsync_is_saving_until_it_has_been_stuck_for_too_long(train):
    source = """
import harness.observe.heartbeat
harness.observe.heartbeat.SAVE_PAUSE_S = 5
class Stuck:
    def fileno(self):
        time.sleep(600)
fit(mlp(), DataLoader(DATA, 8))
os.fsync(Stuck())
"""
    with train.started(source, ranks=1) as job:

        def moving():
            return [beat["moving"] for beat in job.records(0, "beat") if beat["phase"] == "checkpoint"]

        job.until(lambda: False in moving())
        assert moving()[:2] == [True, True]


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("leave", ["break", "sys.exit()"])
def test_rank_0_saves_as_one_rank_once_another_has_ended(train, leave, ranks):
    source = SOURCE.replace("    exec(", f"    if (RANK, step) == (1, 3): {leave}\n    exec(")
    job = train(source + "torch.save(model.state_dict(), 'last.pt')", ranks=ranks)
    assert (job.column("step")[-1], saved_steps(job), failures(job)) == (9, [6, 8], [])
    assert len(files.read(folder_of(job) / "step-00000008.pt")["ranks"]) == 1
    assert train(SOURCE, ranks=ranks, folder=with_checkpoints(job, 6)).column("step", 1) == [7, 8, 9]


@pytest.mark.parametrize(("rank", "leave"), [(0, "sys.exit()"), (1, "os._exit(0)")])
def test_no_rank_waits_for_the_vote_of_one_that_has_ended(train, rank, leave):
    source = "torch.distributed.init_process_group('gloo')" + SOURCE
    job = train(source, env={"DO": f"model[0].bias.data += RANK\nif (RANK, step) == ({rank}, 2): {leave}"})
    # Each has weights of its own, so those of the rank that is left are not the whole state.
    assert (job.column("step", 1 - rank)[-1], saved_steps(job)) == (9, [2])
    assert rank == 0 or "another rank has ended" in failures(job)[0][1]


def test_a_rank_that_fails_leaves_the_last_checkpoint_of_all_ranks_as_the_newest(train):
    job = train(SOURCE, env={"DO": "assert (RANK, step) != (1, 3)"}, check=False)
    assert (job.code, saved_steps(job)) == (1, [2])
