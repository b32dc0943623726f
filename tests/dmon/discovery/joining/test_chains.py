import pytest

from dmon.discovery.joining.job_names import job_name
from tests import logs
from tests.experiments import CRASH, TIME_LIMIT, joined, lines, loss_at, steps_of, write

FIRST = lines(5, 170, 0) + TIME_LIMIT
SECOND = "resuming from checkpoint at step 150\n" + lines(155, 265, 1000) + TIME_LIMIT
THIRD = lines(255, 400, 2000)


def apart(files):
    return sorted([name] for name in files)


@pytest.mark.parametrize(
    "names",
    [
        ["slurm-8.out", "slurm-9.out", "slurm-10.out"],
        ["gpt-7b-48211.log", "gpt-7b-48260.log", "gpt-7b-48301.log"],
        ["48211-lr3e-4.out", "48260-lr3e-4.out", "48301-lr3e-4.out"],
        ["jobs/48211/train.log", "jobs/48260/train.log", "jobs/48301/train.log"],
        ["2026-09-30/23-10-00/main.log", "2026-10-01/03-10-05/main.log", "2026-10-01/07-12-00/main.log"],
        ["train_20260930_231000.log", "train_20261001_031005.log", "train_20261001_071200.log"],
        ["train.log", "train_resume.log", "train_resume2.log"],
    ],
    ids=lambda names: names[1],
)
@pytest.mark.parametrize("timed", [True, False])
def test_jobs_that_continue_each_other_are_one_run(tmp_path, names, timed):
    untimed = [lines(5, 170, seed=1) + TIME_LIMIT, lines(155, 265, seed=2), lines(255, 400, seed=3)]
    write(tmp_path, dict(zip(names, [FIRST, SECOND, THIRD] if timed else untimed, strict=True)))
    assert joined(tmp_path) == [names]
    run = logs.snapshot(tmp_path)
    assert (run.state, run.attempts, run.loss.step.tolist()) == ("finished", 3, list(steps_of(5, 400)))


def test_a_jobs_error_stream_goes_with_it(tmp_path):
    files = {"t-4821.out": lines(5, 170, 0), "t-4821.err": CRASH, "t-4830.out": lines(155, 400, 1000)}
    write(tmp_path, files | {"t-4830.err": ""})
    run = logs.snapshot(tmp_path)
    assert (run.state, run.job_id) == ("finished", "4830")
    assert [event.text[:9] for event in run.events if event.kind == "failure"] == ["Job 4821:"]


@pytest.mark.parametrize(
    "later",
    [
        pytest.param(lines(5, 400, 1000), id="begins again"),
        pytest.param(lines(155, 400, 100), id="ran at the same time"),
        pytest.param(lines(205, 400, 1000), id="begins past its last step"),
        pytest.param(lines(155, 400, 1000, total=900), id="another total"),
        pytest.param(lines(155, 400, 1000, level=3.5), id="another loss"),
        pytest.param(
            lines(155, 400, 1000).replace("step", "iter").replace("| loss", "acc 0.5 nll_loss"),
            id="another format",
        ),
        pytest.param(
            "loaded checkpoint ckpt/step150\n" + lines(155, 400, 1000, counted_from=150), id="a fine-tune"
        ),
    ],
)
def test_a_job_that_does_not_continue_another_stays_apart(tmp_path, later):
    files = {"slurm-1.out": lines(5, 170, 0, more=" | lr 3e-4") + TIME_LIMIT, "slurm-2.out": later}
    write(tmp_path, files)
    assert joined(tmp_path) == apart(files)


@pytest.mark.parametrize(
    "files",
    [
        pytest.param({"lr1e-3-4821.out": FIRST, "lr1e-4-4830.out": SECOND}, id="named for other settings"),
        pytest.param({"seed1.log": FIRST, "seed2.log": SECOND}, id="named for other seeds"),
        pytest.param({"lr_0.1/train.log": FIRST, "lr_0.3/train.log": SECOND}, id="folders of a sweep"),
        pytest.param({"s-4821_0.out": FIRST, "s-4830_1.out": SECOND}, id="another array's other task"),
        pytest.param(
            {"a-1.out": lines(5, 400, 0), "a-2.out": SECOND}, id="from the middle of a finished run"
        ),
        pytest.param(
            {"a-1.out": lines(5, 170, 0, more=" lr 3e-4"), "a-2.out": lines(155, 400, 999, more=" lr 1e-5")},
            id="another learning rate",
        ),
        pytest.param(
            {"a-1.out": lines(5, 300, seed=1), "a-2.out": lines(155, 200, seed=2)},
            id="a branch of a live run without times",
        ),
        pytest.param(
            {"a-1.out": FIRST, "a-2.out": lines(155, 300, 1000), "a-3.out": lines(155, 290, 1001)},
            id="two branches at once",
        ),
        pytest.param(
            {"a-1.out": FIRST, "a-2.out": lines(155, 400, 1000), "a-3.out": lines(155, 400, 2000)},
            id="two branches in turn",
        ),
        pytest.param(
            {"a-1.out": FIRST, "a-2.out": lines(155, 180, 500) + CRASH}
            | {f"a-{job}.out": lines(155, 400, 1000 + job) for job in (3, 4)},
            id="three branches of which one crashed",
        ),
        pytest.param(
            {f"s-4821_{task}.out": lines(155, 200 + task * 50, seed=task) + CRASH for task in range(3)},
            id="an array of fine-tunes without times",
        ),
        pytest.param(
            {f"a-{job}.out": lines(155, 200 + job * 50, seed=job) + TIME_LIMIT for job in range(1, 4)},
            id="fine-tunes without times that all ran out of time",
        ),
        pytest.param(
            {"a-1.out": FIRST, "a-2.out": lines(5, 170, 1) + TIME_LIMIT}
            | {f"a-{job}.out": lines(155, 400, 1000 + job) for job in (3, 4)},
            id="two chains that nothing tells apart",
        ),
    ],
)
def test_a_sweeps_jobs_are_never_joined(tmp_path, files):
    write(tmp_path, files)
    assert joined(tmp_path) == apart(files)


@pytest.mark.parametrize("by", ["loss", "checkpoint", "task", "repeated steps"])
def test_interleaved_chains_are_joined_each_with_its_own(tmp_path, by):
    names, files = [], {}
    for chain in (0, 1):
        same = {"level": 2.0 + chain * (by == "loss"), "seed": chain if by == "repeated steps" else None}
        save = f"saved checkpoint out{chain}/step150.pt\n" * (by == "checkpoint")
        texts = [
            lines(5, 150, chain, **same) + save + lines(155, 170, 150 + chain, **same) + TIME_LIMIT,
            save.replace("saved", "resuming from") + lines(155, 400, 1000 - chain, **same),
        ]
        names.append(
            [f"s-{4820 + n}_{chain}.out" if by == "task" else f"slurm-{2 * n + chain}.out" for n in (1, 2)]
        )
        files |= dict(zip(names[-1], texts, strict=True))
    write(tmp_path, files)
    assert joined(tmp_path) == names


def test_an_experiment_that_is_run_twice_is_two_chains(tmp_path):
    texts = [FIRST, lines(155, 400, 1000), lines(5, 170, 5000) + TIME_LIMIT, lines(155, 400, 6000)]
    write(tmp_path, {f"slurm-{job}.out": text for job, text in enumerate(texts, 1)})
    assert joined(tmp_path) == [["slurm-1.out", "slurm-2.out"], ["slurm-3.out", "slurm-4.out"]]


def test_a_job_that_crashed_before_its_first_save_is_a_link(tmp_path):
    files = {
        "slurm-1.out": FIRST,
        "slurm-2.out": lines(155, 180, 500) + CRASH,
        "slurm-3.out": lines(155, 400, 999),
    }
    write(tmp_path, files)
    assert joined(tmp_path) == [list(files)]


@pytest.mark.parametrize(
    ("name", "text", "is_link"),
    [("slurm", "resuming from step 150\n" + CRASH, True), ("slurm", CRASH, False), ("gpt", CRASH, True)],
)
def test_a_job_that_died_before_its_first_step_is_a_link_if_it_is_known_to_be_one(
    tmp_path, name, text, is_link
):
    files = {f"{name}-{job}.out": each for job, each in enumerate([FIRST, text, lines(155, 400, 999)], 4821)}
    write(tmp_path, files)
    first, died, last = files
    assert joined(tmp_path) == ([[first, died, last]] if is_link else [[first, last], [died]])


@pytest.mark.parametrize(("more", "state"), [("", "starting"), (CRASH, "failed")])
def test_the_last_job_gives_the_state_before_its_first_step(tmp_path, more, state):
    write(tmp_path, {"slurm-1.out": FIRST, "slurm-2.out": "resuming from checkpoint at step 150\n" + more})
    run = logs.snapshot(tmp_path)
    assert (run.state, run.job_id, run.step, run.total_steps, run.attempts) == (state, "2", 170, 400, 2)
    assert [event.kind for event in run.events][:3] == ["start", "failure", "restart"]


def test_a_counter_that_restarts_after_a_resume_counts_on(tmp_path):
    second = "resuming from ckpt/step150\n" + lines(155, 265, 1000, total=250, counted_from=150) + TIME_LIMIT
    third = "resuming from ckpt/step250\n" + lines(255, 400, 2000, total=150, counted_from=250)
    write(tmp_path, {"slurm-1.out": FIRST, "slurm-2.out": second, "slurm-3.out": third})
    run = logs.snapshot(tmp_path)
    assert (run.state, run.total_steps, run.steps_lost) == ("finished", 400, 35)
    assert run.loss.step.tolist() == list(steps_of(5, 400))
    assert logs.snapshot(tmp_path, job="3").step == 150


def test_long_logs_are_joined_by_their_ends(tmp_path):
    start_up = "building the model, which takes a while\n" * 3000
    files = {
        "slurm-1.out": lines(5, 20_020, 0, total=40_000),
        "slurm-2.out": lines(20_005, 40_000, 30_000, total=40_000),
    }
    write(
        tmp_path,
        {name: start_up + text + CRASH * 1000 * (name == "slurm-1.out") for name, text in files.items()},
    )
    assert joined(tmp_path) == [list(files)]


def test_a_chain_is_found_among_many_jobs(tmp_path):
    write(tmp_path, {f"slurm-{job}.out": lines(5, 400, job) for job in range(10, 55)})
    write(tmp_path, {"slurm-1.out": FIRST, "slurm-60.out": lines(155, 400, 1000)})
    assert [names for names in joined(tmp_path) if names[1:]] == [["slurm-1.out", "slurm-60.out"]]


@pytest.mark.parametrize(("script", "runs"), [("train.py", 1), ("other.py", 2)])
def test_the_harnesss_runs_are_joined_if_one_script_wrote_them(tmp_path, script, runs):
    same = {"change": lambda rank, step: {"loss": loss_at(step, rank)}, "total_steps": 400}
    logs.write_run(
        tmp_path / "train-4821", steps=170, end="stopped", job_id="4821", argv=["train.py"], **same
    )
    later = {"first": 151, "began": logs.T0 + 1000, "job_id": "4830", "argv": [script]}
    logs.write_run(tmp_path / "train-4830", steps=400, **later, **same)
    assert len(joined(tmp_path)) == runs
    if runs == 1:
        run = logs.snapshot(tmp_path)
        assert (run.state, run.attempts, run.steps_lost, len(run.loss)) == ("finished", 2, 20, 400)
        assert run.goodput == pytest.approx(400 / 1250, abs=0.01)
        assert (logs.snapshot(tmp_path, at=100).state, len(run.ranks)) == ("running", 2)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("out/runs/Sep30_23-10-00_node01", "out/runs/Oct01_03-10-05_node17", True),
        ("lightning_logs/version_0", "lightning_logs/version_1", True),
        ("4821/slurm-4821.out", "4830/slurm-4830.out", True),
        ("a/runs/Sep30_23-10-00_node01", "b/runs/Sep30_23-10-00_node01", False),
        ("gpt-1b-4821.out", "gpt-7b-4830.out", False),
        ("dim1024.log", "dim2048.log", False),
    ],
)
def test_only_a_job_id_a_date_or_a_running_number_may_differ_in_a_name(one, other, same):
    assert (job_name(one).family == job_name(other).family) == same


def test_a_job_that_was_killed_may_have_lost_its_last_lines(tmp_path):
    later = "resuming from checkpoint at step 350\n" + lines(355, 400, 1000)
    write(tmp_path, {"slurm-1.out": lines(5, 320, 0) + TIME_LIMIT, "slurm-2.out": later})
    run = logs.snapshot(tmp_path)
    assert (run.attempts, run.steps_lost, run.step) == (2, 0, 400)


def test_a_long_chain_is_one_run(tmp_path):
    for job in range(50):
        resume = f"resuming from checkpoint at step {job * 20}\n" * bool(job)
        text = lines(job * 20 + 5, job * 20 + 30, job * 100, total=2000)
        write(tmp_path, {f"slurm-{job + 1}.out": resume + text + TIME_LIMIT})
    run = logs.snapshot(tmp_path)
    assert (run.attempts, run.steps_lost, run.step) == (50, 490, 1010)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_the_time_between_jobs_is_not_in_the_step_rate(tmp_path, line_end):
    files = {"slurm-1.out": FIRST, "slurm-2.out": lines(155, 180, 1000)}
    write(tmp_path, {name: text.replace("\n", line_end) for name, text in files.items()})
    run = logs.snapshot(tmp_path)
    assert (run.attempts, set(run.throughput.curve.mean.tolist())) == (2, {1.0})


def test_a_numbered_part_without_a_step_is_a_link(tmp_path):
    texts = [FIRST, "resuming from step 150\n" + CRASH, lines(155, 400, 999)]
    files = {f"train_part{number}.log": text for number, text in enumerate(texts, 1)}
    write(tmp_path, files)
    assert joined(tmp_path) == [list(files)]


def test_a_replay_names_the_job_of_its_moment(tmp_path):
    write(tmp_path, {"slurm-1.out": FIRST, "slurm-2.out": SECOND, "slurm-3.out": THIRD})
    assert [logs.snapshot(tmp_path, at=step).job_id for step in (100, 200, 300)] == ["1", "2", "3"]
