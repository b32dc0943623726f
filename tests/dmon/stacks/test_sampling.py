"""`dmon profile` on real jobs without the observer, whose costs are planted."""

import json
import sys
from contextlib import contextmanager

import psutil
import pytest

from dmon.errors import InputError
from dmon.profile.values import SourceLine
from dmon.stacks import node, py_spy
from dmon.stacks.sampled import profile_of
from dmon.stacks.values import Answers, NodeAnswer, RankStack, Request, Sampled, SampledLine, Selector
from tests.commands import installed, refused
from tests.dmon.stacks.hangs import arrived
from tests.dmon.stacks.planted import SCRIPT, true_profile
from tests.dmon.stacks.test_launchers import launched
from tests.dmon.stacks.test_one_host import sleeping
from tests.dmon.stacks.test_slurm import cluster, submitted  # noqa: F401
from tests.slurm import slurm  # noqa: F401

slow = pytest.mark.slow
many_looks_fail = pytest.mark.xfail(sys.version_info >= (3, 14), reason="a limit that docs/profile.md states")


@contextmanager
def planted(train, plant, ranks=1):
    with train.started(SCRIPT, ranks=ranks, plain=True, env={"PLANT": plant}) as run:
        run.until(lambda: arrived(run.folder, ranks))
        workers = psutil.Process(run.pids[0]).children()
        try:
            yield run
        finally:
            for worker in workers:
                worker.kill()


@pytest.mark.parametrize(
    ("plant", "function", "marks"),
    [
        ("stray", "count_words", (None, None)),
        ("loader workers", "decode_jpeg", ("data", "worker")),
        pytest.param("loader", "decode_jpeg", ("data", None), marks=slow),
        pytest.param("layer thread", "slow_layer", ("forward", None), marks=slow),
        pytest.param("save", "save", ("checkpoint", None), marks=[slow, many_looks_fail]),
    ],
)
def test_each_share_is_within_five_points(train, plant, function, marks):
    with planted(train, plant) as run:
        profile = true_profile(run.folder, [function, "poll_server"], "--pid", run.pids[0])
    lines = profile["lines"]
    assert (profile["source"], profile["phases"], profile["ranks"]) == ("processes", None, 1)
    assert [line["share"] for line in lines] == sorted((line["share"] for line in lines), reverse=True)
    assert sum(line["share"] for line in lines) == pytest.approx(1)
    top = next(line for line in lines if line["function"] != "poll_server")
    assert top["function"] == function
    assert (top["phase"], top["wait"]) == marks and top["file"].endswith("train.py")
    assert 'time.sleep(0.03); api_key = "***"' in [line["text"] for line in lines]


@slow
def test_a_rank_that_waits_in_a_collective_is_marked_and_not_blamed(train):
    with planted(train, "rank by_hand", ranks=2) as run:
        profile = true_profile(run.folder, ["average"], "--pid", run.warm.pid, "--rank", 0)
        assert refused(installed("profile", "--pid", run.warm.pid, "--rank", 2, "--seconds", 1), "Rank 2")
    top = profile["lines"][0]
    assert (top["function"], top["wait"], profile["lines_of_rank"]) == ("average", "ranks", 0)
    assert profile["difference"]["rank"] == 1


@slow
def test_equal_ranks_have_no_slow_one(train):
    with planted(train, "loader", ranks=2) as run:
        profile = true_profile(run.folder, ["decode_jpeg"], "--pid", run.warm.pid, ranks=(0, 1))
    assert (profile["ranks"], profile["difference"], profile["lines_of_rank"]) == (2, None, None)


def assert_rank_1_reads_its_shard(profile):
    difference, top = profile["difference"], profile["lines"][0]
    assert (profile["ranks"], profile["lines_of_rank"], top["function"]) == (2, 1, "read_shard")
    assert (difference["rank"], difference["line"]["function"]) == (1, "read_shard")
    assert difference["line"]["share"] == pytest.approx(top["share"], abs=0.05)


@slow
def test_torchruns_slow_rank_is_found_from_the_log(tmp_path):
    with launched(tmp_path, "torchrun --nproc-per-node=2 train.py > train.log", SCRIPT, PLANT="rank"):
        assert_rank_1_reads_its_shard(
            true_profile(tmp_path, ["read_shard"], tmp_path / "train.log", ranks=[1])
        )
        printed = installed("profile", tmp_path / "train.log", "--seconds", 2).out
    assert "rank 1" in printed and "read_shard" in printed and "time.sleep(0.1)" in printed


@slow
def test_a_slurm_jobs_slow_rank_is_found_from_the_login_node(cluster, tmp_path):  # noqa: F811
    with submitted(cluster, tmp_path, "srun python train.py", source=SCRIPT, PLANT="rank") as job:
        profile = true_profile(tmp_path, ["read_shard"], "--job", job, ranks=[1], enter=cluster.login)
    assert_rank_1_reads_its_shard(profile)
    assert profile["difference"]["host"] == "node02"
    ended = installed("profile", "--job", job, "--json", enter=cluster.login)
    assert (ended.code, json.loads(ended.out)["lines"]) == (0, [])


@pytest.mark.parametrize(
    ("busy_pct", "slow_rank"), [((100, 50), 1), ((50, 100), None), ((100, 100), None), ((None, None), None)]
)
def test_a_line_that_may_wait_for_the_gpu_is_blamed_only_where_the_gpu_is_idle(busy_pct, slow_rank):
    """Rank 1 spends half its time at a line of plain Python, which might also be `float(loss)`."""

    def rank(number, share):
        backward = SampledLine(SourceLine("train.py", 9, "train", 1 - share), 0, 0)
        unclear = SampledLine(SourceLine("train.py", 3, "tally", share), 0, share)
        sampled = Sampled(1500, 0, True, (backward, unclear))
        return RankStack(number, "node01", 100 + number, gpu_util_pct=busy_pct[number], sampled=sampled)

    found = profile_of(Answers((NodeAnswer("node01", (rank(0, 0.01), rank(1, 0.5))),)), 5, None).difference
    assert (found and found.rank) == slow_rank


@pytest.mark.parametrize("problem", [py_spy.FORBIDDEN, "py-spy is not installed beside dmon"])
def test_it_says_why_no_stack_can_be_read(tmp_path, monkeypatch, problem):
    def refuse(*arguments, pid):
        raise py_spy.Unreadable(problem)

    monkeypatch.setattr(py_spy, "_run", refuse)
    with sleeping(tmp_path) as process:
        answer = node.look(Request(Selector(pid=process.pid), 60, sample_s=1))
    with pytest.raises(InputError, match=f"{problem}.*dmon run"):
        profile_of(Answers((answer,)), 1, None)


def test_the_frame_that_python_adds_around_a_constructor_is_not_a_line_of_the_script(monkeypatch):
    """The frames are as py-spy gives them on Python 3.14."""
    seen = [
        ("/job/train.py", 34, "save"),
        ("__init__", 0, "__init__"),
        ("/env/site-packages/torch/__init__.py", 789, "__init__"),
    ]
    recording = {
        "shared": {"frames": [{"file": file, "line": line, "name": name} for file, line, name in seen]},
        "profiles": [{"name": "Thread 7", "samples": [[0, 1, 2]]}],
    }
    monkeypatch.setattr(py_spy, "_run", lambda *arguments, pid: json.dumps(recording))
    assert py_spy.record(7, 1, 1) == {"Thread 7": [(seen[2], seen[0])]}
