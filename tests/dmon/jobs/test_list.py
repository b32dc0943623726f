"""`dmon jobs` without a terminal, and with stand-ins for Slurm's commands."""

import json
import os
import time

import pytest

from dmon.catalog import Query, runs
from dmon.jobs import JobList, SlurmSource, job_list
from dmon.slurm import commands
from tests import logs
from tests.commands import refused, steps_text
from tests.harness.jobs import wait_until
from tui.text.job_verdicts import job_row

CRASH = "Traceback (most recent call last):\n  File \"train.py\", line 3, in <module>\nKeyError: 'label'\n"
KILLED = "srun: error: n1: task 0: Killed\n"


def aged(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def timed_steps(last, total):
    """A step a second, up to now."""
    times = (time.strftime("%F %T", time.localtime(time.time() - last + n)) for n in range(1, last + 1))
    return "".join(f"{when} step {n}/{total} loss 2.5\n" for n, when in enumerate(times, 1))


def test_trouble_comes_first_and_each_command_is_asked_once(cluster, listed, monkeypatch):
    monkeypatch.setenv("SQUEUE_STATES", "PD")
    monkeypatch.setenv("SACCT_FORMAT", "JobID")
    cluster.accounted(1, "COMPLETED")
    cluster.log("slurm-1.out", steps_text(1, 100))
    cluster.queued(2, "PENDING", Reason="Priority")
    cluster.queued(3, TimeLeft="1-00:00:00")
    cluster.log("slurm-3.out", timed_steps(30, 900))
    cluster.queued(4, TimeLeft="5:00")
    cluster.log("slurm-4.out", timed_steps(30, 900))
    cluster.accounted(5, "FAILED", ExitCode="1:0")
    cluster.log("slurm-5.out", CRASH)
    found = listed()
    assert [(key, job["trouble"]) for key, job in found.items()] == [
        *[("5", "error"), ("4", "warning"), ("3", None), ("2", None), ("1", None)]
    ]
    assert "KeyError" in found["5"]["verdict"] and found["5"]["run"]["step"] is None
    assert "5 min left" in found["4"]["verdict"] and found["3"]["run"]["step"] == 30
    assert (found["2"]["reason"], found["2"]["run"], found["2"]["started"]) == ("Priority", None, None)
    assert cluster.asked == ["sacct", "squeue"]


@pytest.mark.parametrize(
    ("state", "text", "trouble", "run_state", "phrase"),
    [
        ("COMPLETED", steps_text(1, 9) + CRASH, "error", "failed", "Slurm says COMPLETED"),
        ("FAILED", steps_text(1, 100), "error", "failed", "Slurm says FAILED"),
        ("COMPLETED", steps_text(1, 9), None, "finished", "short of its planned total"),
        ("TIMEOUT", steps_text(1, 9), "warning", "stopped", "TIMEOUT"),
        ("PREEMPTED", steps_text(1, 9), "warning", "stopped", "PREEMPTED"),
        ("CANCELLED by 987654", steps_text(1, 9), "warning", "stopped", "by user 987654"),
        (f"CANCELLED by {os.getuid()}", steps_text(1, 9), None, "stopped", "CANCELLED"),
        ("COMPLETED", "40 shards written\n", None, None, "40 shards written"),
        (
            "FAILED",
            "/var/spool/job1/slurm_script: line 4: pyton: not found\n",
            "error",
            None,
            "pyton: not found",
        ),
        (
            "COMPLETED",
            "/var/job1/slurm_script: 4: pyton: not found\ndone\n",
            "warning",
            None,
            "pyton: not found",
        ),
        ("FAILED", steps_text(1, 9) + "bad shard\n", "error", "failed", "Last line: bad shard"),
        ("OUT_OF_MEMORY", "", "error", None, "OUT_OF_MEMORY"),
    ],
)
def test_the_verdict_takes_in_both_slurm_and_the_log(
    cluster, listed, state, text, trouble, run_state, phrase
):
    cluster.accounted(7, state)
    cluster.log("slurm-7.out", text)
    job = listed()["7"]
    assert (job["trouble"], job["run"] and job["run"]["state"]) == (trouble, run_state)
    assert phrase in job["verdict"] and job["slurm_state"] == state.split()[0]


def test_a_job_that_failed_after_its_training_finished_is_trouble(cluster, listed):
    cluster.accounted(7, "FAILED", ExitCode="2:0")
    logs.write_run(cluster.work / "logs/train-7", job_id="7")
    job = listed()["7"]
    assert (job["trouble"], job["run"]["state"]) == ("error", "finished") and "exit code 2" in job["verdict"]


def test_slurm_tells_why_the_harness_was_stopped(cluster, listed):
    cluster.accounted(7, "TIMEOUT")
    logs.write_run(cluster.work / "logs/train-7", job_id="7", end="stopped")
    job = listed()["7"]
    assert (job["trouble"], job["run"]["diagnosis"]["cause"]) == ("warning", "time_limit")


def test_a_shell_is_listed_plainly(cluster, listed):
    cluster.accounted(7, "FAILED", JobName="bash", SubmitLine="srun --pty bash")
    cluster.accounted(8, "FAILED", JobName="python", SubmitLine="srun python train.py")
    assert {key: job["trouble"] for key, job in listed().items()} == {"7": None, "8": "error"}


@pytest.mark.parametrize(
    ("state", "step_state", "ending", "cause"),
    [
        ("OUT_OF_MEMORY", "OUT_OF_MEMORY", "", "host_oom"),
        ("OUT_OF_MEMORY", "OUT_OF_MEMORY", KILLED, "host_oom"),
        ("FAILED", "OUT_OF_MEMORY", KILLED, "host_oom"),
        ("COMPLETED", "OUT_OF_MEMORY", "", "host_oom"),
        ("NODE_FAIL", "CANCELLED", "", "node_failure"),
        ("FAILED", "OUT_OF_MEMORY", CRASH, "exception"),
    ],
)
def test_the_accounting_is_evidence(cluster, listed, dmon, state, step_state, ending, cause):
    cluster.accounted(48211, state)
    cluster.accounted("48211.0", step_state)
    log = cluster.log("out/train.48211.log", steps_text(1, 9) + ending)
    answers = (dmon("status", *paths, "--job", 48211, "--json").out for paths in ((), (log.parent,)))
    for run in (listed()["48211"]["run"], *(json.loads(each)["runs"][0] for each in answers)):
        assert (run["state"], run["diagnosis"]["cause"]) == ("failed", cause)
        (evidence,) = (each["text"] for each in run["diagnosis"]["evidence"] if each["file"] == "sacct")
        assert ("NODE_FAIL" if state == "NODE_FAIL" else "OUT_OF_MEMORY") in evidence


def test_a_step_that_failed_before_a_requeue_is_not_the_jobs_end(cluster, listed):
    cluster.accounted(7, "NODE_FAIL")
    cluster.accounted("7.0", "NODE_FAIL")
    cluster.accounted(7, "COMPLETED")
    cluster.log("slurm-7.out", steps_text(1, 100))
    job = listed()["7"]
    assert (job["slurm_state"], job["trouble"], job["run"]["state"]) == ("COMPLETED", None, "finished")


def test_an_old_job_with_the_same_id_does_not_judge_a_log(cluster, dmon, tmp_path):
    cluster.accounted(7, "OUT_OF_MEMORY", Submit=1_600_000_000, Start=1_600_000_001, End=1_600_000_100)
    (tmp_path / "slurm-7.out").write_text(steps_text(1, 100))
    assert "FINISHED" in dmon("status", "slurm-7.out", "--job", 7).out


@pytest.mark.parametrize(
    ("release", "fields", "name"),
    [
        ("24.05.1", {"StdOut": "far/%x-%3j.txt"}, "far/train-007.txt"),
        ("22.05.8", {"SubmitLine": "sbatch --output=far/%x.txt job.sh"}, "far/train.txt"),
        ("22.05.8", {"SubmitLine": "sbatch --time 5 job.sh -o result.txt"}, "far/by-script.n1"),
        ("20.11.9", {}, "slurm_logs/train_7.out"),
    ],
)
def test_an_ended_jobs_log_is_found_on_each_release(cluster, listed, release, fields, name):
    cluster.replace("srun", f"echo slurm {release}")
    cluster.accounted(7, "COMPLETED", **fields)
    cluster.log("job.sh", "#!/bin/sh\n#SBATCH -J train -o far/by-script.%N  # -e no\n")
    cluster.log("result.txt", steps_text(1, 5))
    aged(cluster.log("seed7.log", steps_text(1, 5)), 9000)
    log = cluster.log(name, steps_text(1, 100))
    job = listed()["7"]
    assert (job["log"], job["run"]["step"]) == (str(log), 100)


def test_the_row_says_so_where_no_log_is_found(cluster, listed):
    cluster.accounted(7, "FAILED")
    assert f"No log of it was found in {cluster.work}" in listed()["7"]["verdict"]


def test_a_file_belongs_to_the_last_job_that_wrote_it(cluster, listed, dmon):
    cluster.queued(7, "FAILED", "train.log", StartTime=int(time.time()) - 65)
    cluster.queued(8, "RUNNING", "train.log")
    cluster.queued(9, "PENDING", "train.log")
    cluster.queued(10, "PENDING")
    cluster.queued(11, "RUNNING", "appended.log")
    cluster.log("train.log", steps_text(1, 9))
    for name in ("slurm-10.out", "appended.log"):
        aged(cluster.log(name, steps_text(1, 100)), 9000)
    found = listed()
    assert [key for key, job in found.items() if job["run"]] == ["8"]
    assert "Job 8 has since written to its log" in found["7"]["verdict"]
    record = (
        f"JobId=9 JobName=x\n JobState=PENDING\n WorkDir={cluster.work}\n StdOut={cluster.work}/train.log"
    )
    cluster.replace("scontrol", f"echo '{record}'")
    aged(cluster.log("logs/slurm-9.out", steps_text(1, 100)), 9000)
    assert dmon("status", "--job", 9).out == "Job 9 is queued: no reason given.\n"


def test_the_folder_of_dmon_run_is_found_from_the_batch_script(cluster, listed):
    script = cluster.log("job.sh", '#!/bin/sh\ncd code\ndmon run --log-dir "../runs" python train.py\n')
    (cluster.work / "code").mkdir()
    logs.write_run(cluster.work / "runs/train-7", job_id="7")
    logs.write_run(cluster.work / "runs/train-6", job_id="6")
    cluster.queued(7, "COMPLETED", Command=script)
    assert listed()["7"]["run"]["name"] == "train-7"


def test_the_metric_can_be_chosen(cluster, listed, dmon):
    cluster.accounted(7, "COMPLETED")
    cluster.log("slurm-7.out", "".join(f"step {n}/9 loss 2.0 accuracy 0.{n}\n" for n in range(1, 10)))
    assert "accuracy  0.9000  ▁" in dmon("jobs", "--metric", "accuracy").out
    cluster.log("dmon.toml", 'metric = "accuracy"')
    assert listed()["7"]["run"]["headline"]["name"] == "accuracy"


def test_a_name_stays_text(cluster, listed, dmon):
    name = "a|b\n8|[bold]\x1b]0;x\x07 c"
    cluster.queued(7, "PENDING", Name=name)
    assert [job["name"] for job in listed().values()] == [name]
    assert "a|b 8|[bold] c" in dmon("jobs").out


def test_a_failing_sacct_leaves_the_controllers_jobs(cluster, dmon):
    cluster.queued(7)
    cluster.replace("sacct", "echo Slurm accounting storage is disabled >&2; exit 1")
    done = dmon("jobs")
    assert done.code == 0 and "running" in done.out and "accounting storage is disabled" in done.err


def test_a_short_answer_with_slurms_usual_separator_is_read(cluster, listed):
    cluster.replace("sacct", "echo 'CLUSTER: a'; echo '7|7|FAILED|1:0|2026-01-05T10:00:00'")
    assert listed()["7"]["trouble"] == "error"


def test_no_answer_is_not_an_empty_list(cluster, dmon, monkeypatch):
    assert json.loads(dmon("jobs", "--json").out) == {"v": 1, "jobs": []}
    monkeypatch.setattr(commands, "TIMEOUT_S", 0.2)
    for command in ("squeue", "sacct"):
        cluster.replace(command, "exec /bin/sleep 999")
    assert refused(dmon("jobs", "--json"), "squeue gave no answer")


def test_without_slurm_bare_dmon_lists_the_runs_under_the_folder(dmon, tmp_path, monkeypatch):
    assert refused(dmon(), "holds no runs") and refused(dmon("jobs"), "squeue is not installed")
    logs.write_run(tmp_path / "a/b/good")
    (tmp_path / "bad.log").write_text(steps_text(1, 9) + CRASH)
    (tmp_path / "install.log").write_text(CRASH)
    _, bad, good, *_ = dmon().out.splitlines()
    assert "bad.log" in bad and "KeyError" in bad and "a/b/good" in good
    monkeypatch.setattr(runs, "SEARCH_S", 0)
    done = dmon()
    assert "a/b/good" not in done.out and "too large" in done.err


def test_a_folder_called_jobs_is_still_opened(cluster, dmon, tmp_path):
    logs.write_run(tmp_path / "jobs/old")
    assert "FINISHED" in dmon("jobs").out
    assert json.loads(dmon("jobs", "--json").out)["jobs"] == []


def test_a_watched_list_asks_twice_a_minute_and_follows_the_logs(cluster, monkeypatch):
    cluster.queued(7)
    log = cluster.log("slurm-7.out", steps_text(1, 5))
    source, began = SlurmSource(Query(())), time.monotonic()
    watched, shown = JobList(source, job_row), []
    for second in range(120):
        monkeypatch.setattr(time, "monotonic", lambda second=second: began + second)
        source.version(wait=True)
        if update := watched.tick():
            shown += [(row.state, row.step) for row in update.rows]
        if second == 50:
            log.write_text(steps_text(1, 9) + CRASH)
    assert list(dict.fromkeys(shown)) == [("running", None), ("running", 5), ("failed", 9)]
    assert cluster.asked == ["sacct"] * 4 + ["squeue"] * 4


def test_each_folder_is_listed_once_and_logs_past_the_limit_are_closed(cluster, monkeypatch):
    for job_id in range(1000, 1010):
        cluster.accounted(job_id, "COMPLETED")
        cluster.queued(job_id + 10, output=f"logs/a-{job_id + 10}.out")
        for each in (job_id, job_id + 10):
            size = cluster.log(f"logs/a-{each}.out", steps_text(1, 9)).stat().st_size
    source, scandir, folders = SlurmSource(Query(())), os.scandir, []
    source.version(wait=True)
    monkeypatch.setattr(os, "scandir", lambda folder: folders.append(folder) or scandir(folder))
    monkeypatch.setattr(job_list, "OPEN_BYTES", 3 * size)
    watched = JobList(source, job_row)
    update = wait_until(lambda: (update := watched.tick()) and not update.unread and update)
    assert [row.step for row in update.rows] == [9] * 20
    # For the names of Slurm's files, for the harness's folders, and for settings, whose listing may expire.
    assert folders.count(cluster.work / "logs") < 10
    assert sum(reader.bytes_held for reader in watched._readers.values()) == 3 * size


def test_status_gives_the_end_of_a_job_that_never_trained(cluster, dmon):
    cluster.accounted(7, "OUT_OF_MEMORY")
    cluster.log("slurm-7.out", "loading the data set\n")
    assert dmon("status", "--job", 7).out.endswith("training lines. Last line: loading the data set\n")
    (run,) = json.loads(dmon("status", "--job", 7, "--json").out)["runs"]
    assert (run["state"], run["diagnosis"]["cause"]) == ("failed", "host_oom")


def test_in_a_large_folder_only_files_named_as_logs_are_opened(dmon, tmp_path):
    for name in ("train.log", "metrics.txt", "attempt2"):
        (tmp_path / name).write_text(steps_text(1, 100))
    assert "attempt2" in dmon().out
    for number in range(100):
        (tmp_path / f"sample{number}.txt").touch()
    assert [name in dmon().out for name in ("train.log", "metrics.txt", "attempt2")] == [True, True, False]


def test_status_gives_the_exit_code_and_last_line_of_a_failure_without_a_cause(cluster, dmon):
    cluster.accounted(7, "FAILED", ExitCode="3:0")
    cluster.log("slurm-7.out", steps_text(1, 9) + "bad shard\n")
    assert "FAILED (exit code 3). Last line: bad shard" in dmon("status", "--job", 7).out


def test_without_slurm_a_short_id_is_found_at_the_end_of_a_name(cluster, dmon):
    for job_id in (20, 120):
        cluster.log(f"bert-{job_id}.out", steps_text(1, 9))
    assert dmon("status", cluster.work, "--job", 20).out.startswith("bert-20.out")
