"""The list of jobs in a real terminal."""

import os
import re
import time

from tests.commands import steps_text
from tests.dmon.jobs.test_arrays import write_tasks
from tests.screens import DMON, Terminal

ENTER, ESCAPE, DOWN, END = "\r", "\x1b", "\x1b[B", "\x1b[F"


def test_enter_opens_an_array_and_then_a_task_and_escape_leads_back(cluster, tmp_path):
    write_tasks(cluster)
    for task, state in enumerate(("COMPLETED", "FAILED", "COMPLETED")):
        cluster.accounted(f"48211_{task}", state, JobIDRaw=48212 + task)
    cluster.queued(48300, "PENDING", Reason="Resources", Name="[bold]next")
    cluster.queued(48301, Name="llama-1b-long-context", TimeLeft="2:00:00")
    cluster.log(
        "slurm-48301.out", "".join(f"step {n}/5000 loss {9 / n:.3f} 41.2k tok/s\n" for n in range(1, 99))
    )
    with Terminal(DMON, cwd=tmp_path) as terminal:
        terminal.wait_for("1 failed, 2 finished. 48211_1: After step 9")
        terminal.wait_for(
            lambda text: re.search(r"48301 .* running +98/5k +0.09200 [▁-▇]+ +41k tok/s .*-/2h", text)
        )
        assert (
            re.search(r"\[bold]next +queued +Queued: Resources", terminal.text) and " loss " in terminal.text
        )
        terminal.press(ENTER)
        terminal.wait_for("48211_2")
        terminal.press(DOWN + ENTER)
        terminal.wait_for(lambda text: "slurm-48211_1.out  FAILED" in text and "esc: jobs" in text)
        terminal.press(ESCAPE)
        terminal.wait_for("─ 48211_1 train")
        terminal.press("q")
        assert terminal.exit_code() == 0 and b"48211 train: 1 failed" in terminal.received
    assert cluster.asked.count("squeue") == cluster.asked.count("sacct")


def test_job_on_an_array_lists_its_tasks(cluster):
    write_tasks(cluster)
    with Terminal(DMON, "--job", 48211, "--ascii", cwd=cluster.work) as terminal:
        terminal.wait_for(lambda text: re.search(r"X 48211_1 .*failed", text) and "Array 48211" in text)


def test_a_long_list_scrolls_at_any_size(cluster, tmp_path):
    for job_id in range(100, 160):
        cluster.accounted(job_id, "FAILED" if job_id % 2 else "COMPLETED", End=2_000_000_000 - job_id)
    with Terminal(DMON, "jobs", cwd=tmp_path) as terminal:
        terminal.wait_for(" 1/60 ")
        terminal.press(END)
        terminal.wait_for(lambda text: "60/60" in text and "· 158 " in text)
        for rows, columns in ((3, 12), (8, 40), (50, 200)):
            terminal.screen.resize(rows, columns)
            terminal.child.setwinsize(rows, columns)
            terminal.read(0.3)
        terminal.wait_for(lambda text: "verdict" in text and "· 158 " in text)


def test_a_slurm_that_hangs_blocks_neither_the_folders_runs_nor_q(cluster):
    for command in ("squeue", "sacct"):
        cluster.replace(command, "exec /bin/sleep 60")
    cluster.log("train.log", steps_text(1, 100))
    with Terminal(DMON, cwd=cluster.work) as terminal:
        terminal.wait_for(lambda text: re.search("train.log +finished", text) and "squeue" in text)
        terminal.press(ENTER)
        terminal.wait_for("FINISHED")
        terminal.press("q")
        assert terminal.exit_code() == 0


def test_a_slow_sacct_does_not_hold_back_the_queue(cluster, tmp_path):
    cluster.replace("sacct", "exec /bin/sleep 60")
    cluster.queued(7, "PENDING", Reason="DependencyNeverSatisfied")
    with Terminal(DMON, "jobs", cwd=tmp_path) as terminal:
        terminal.wait_for(lambda text: "1 in trouble" in text and "DependencyNeverSatisfied" in text)


def test_a_job_of_a_chain_has_its_own_fate_and_opens_the_whole_experiment(cluster, listed, tmp_path):
    cluster.accounted(1001, "TIMEOUT")
    first = cluster.log("logs/gpt-1001.out", steps_text(1, 40) + "Saved checkpoint to ckpt/step_40.pt\n")
    os.utime(first, (time.time() - 30,) * 2)
    cluster.queued(1002, output="logs/gpt-1002.out")
    cluster.log("logs/gpt-1002.out", "Resumed from ckpt/step_40.pt\n" + steps_text(41, 70))
    job = listed()["1001"]
    assert (job["run"]["state"], job["run"]["step"], job["trouble"]) == ("stopped", 40, None)
    assert "Job 1002 went on with it" in job["verdict"]
    with Terminal(DMON, "jobs", cwd=tmp_path, size=(120, 24)) as terminal:
        terminal.wait_for("40/100")
        terminal.press(DOWN + ENTER)
        terminal.wait_for(lambda text: "gpt-1001.out+" in text and "job 1002 running" in text)
        assert "step 70" in terminal.text
