"""The rules that pick the suspect, on cases that are hard to stage with real ranks."""

import pytest

from dmon.health.stacks import Frame
from dmon.stacks.folding import report_of
from dmon.stacks.places import motion_of, place_of
from dmon.stacks.rank_variables import read_rank
from dmon.stacks.values import Answers, NodeAnswer, RankStack
from tui.text.stacks import report_text, shorten_path

TORCH = "/env/site-packages/torch/"
BACKWARD = (Frame(TORCH + "autograd/graph.py", 9, "_engine_run_backward"), Frame("train.py", 20, "main"))
BARRIER = (Frame(TORCH + "distributed/distributed_c10d.py", 9, "barrier"), Frame("train.py", 30, "main"))
REDUCE = (Frame(TORCH + "distributed/distributed_c10d.py", 5, "all_reduce"), Frame("train.py", 25, "main"))
ITEM, LAUNCH, LOAD = ((Frame("train.py", line, "main"),) for line in (22, 18, 10))
PLACES = {BACKWARD: "collective", BARRIER: "collective", REDUCE: "collective", ITEM: "gpu", LAUNCH: "gpu"}


def report(*stacks, size=None, motions=(), **answers):
    motions = motions or ["still"] * len(stacks)
    ranks = tuple(
        RankStack(at, "a", 100 + at, stack, motion, PLACES.get(stack, "host"), world_size=size or len(stacks))
        for at, (stack, motion) in enumerate(zip(stacks, motions, strict=True))
    )
    return report_of(Answers((NodeAnswer("a", ranks),), **answers))


@pytest.mark.parametrize(
    ("stacks", "rank"),
    [
        ((ITEM, LOAD), 1),
        ((LOAD, ITEM, LAUNCH, BACKWARD), 0),
        ((LOAD, LOAD, BACKWARD), None),
        ((BACKWARD, BARRIER), 1),
        ((BARRIER, BARRIER, BACKWARD), 2),
        # Either rank 0 evaluates alone, or rank 1 saves alone.
        ((REDUCE, BARRIER), None),
        ((ITEM, BARRIER), None),
        # Only rank 0 prints the loss, and the others run ahead. Any rank's kernel may be the stuck one.
        ((ITEM, LAUNCH, LAUNCH), None),
        ((ITEM, BACKWARD, BACKWARD), None),
        ((LOAD,), None),
    ],
)
def test_a_rank_is_named_only_where_the_stacks_single_it_out(stacks, rank):
    suspect = report(*stacks).suspect
    assert (suspect and suspect.rank) == rank


def test_on_a_busy_gpu_only_a_collective_that_blocks_the_host_counts_as_one():
    places = [place_of(stack, "", "running", 100.0, True, False) for stack in (REDUCE, BARRIER, LAUNCH)]
    assert places == ["gpu", "collective", "gpu"]


def test_a_rank_is_not_named_while_any_other_moves():
    assert report(LOAD, BACKWARD, BACKWARD, motions=["still", "still", "moves"]).suspect is None


def test_a_rank_that_was_not_seen_is_gone_only_if_every_node_has_answered():
    assert report(ITEM, ITEM, size=3, is_whole_job=True).suspect.rank == 2
    assert report(ITEM, ITEM, size=3).suspect is None
    unseen = report(ITEM, ITEM, size=3, is_whole_job=True, failed=(("b", "execve(): No such file"),))
    assert unseen.suspect is None and "dmon could not look at b: execve(): No such file." in unseen.findings


def test_a_silent_node_is_the_suspect_only_while_the_others_wait():
    suspect = report(ITEM, ITEM, size=4, silent=("b",)).suspect
    assert (suspect.rank, suspect.host) == (None, "b")
    assert report(ITEM, ITEM, size=4, silent=("b",), motions=["moves"] * 2).suspect is None


def test_a_rank_that_passes_through_lines_moves_and_one_that_comes_back_loops():
    assert motion_of([LOAD] * 70 + [LAUNCH] * 70) == "moves"
    assert motion_of([LOAD, LAUNCH] * 70) == "loops"
    assert motion_of([BACKWARD, ITEM] * 70) == "moves"
    assert motion_of([(Frame("<frozen os>", 1, "get"), *LOAD)] + [LOAD] * 140) == "still"


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ("SLURM_PROCID=0 SLURM_NTASKS=4", None),
        ("SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4", 3),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 OMPI_COMM_WORLD_RANK=1", 1),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 RANK=5", 5),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 NODE_RANK=0 LOCAL_RANK=1 WORLD_SIZE=2", 1),
        ("PMI_RANK=2", 2),
        ("LOCAL_RANK=1 WORLD_SIZE=8", None),
        ("RANK=first", None),
    ],
)
def test_the_innermost_launchers_variables_give_the_rank(variables, rank):
    assert read_rank(dict(each.split("=") for each in variables.split())).rank == rank


def test_a_processs_text_cannot_restyle_the_terminal_and_a_long_path_loses_its_folders():
    assert "\x1b" not in report_text(report((Frame("/a/\x1b[2Jb.py", 1, "f\x1b]0;x\x07"),), BACKWARD))
    assert shorten_path("  load (/home/me/project/data.py:88)", 28) == "  load (project/data.py:88)"
