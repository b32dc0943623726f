"""How long `dmon stacks` takes from the nodes' answers to its text and JSON, for a large job."""

import json
import time
from pathlib import Path

import msgspec

from benchmarks import figures
from dmon.actions.stacks import stacks_json
from dmon.health.stacks import Frame
from dmon.stacks.folding import report_of
from dmon.stacks.values import Answers, NodeAnswer, RankStack
from tui.text.stacks import report_text

RANKS, PER_NODE, DEPTH, STAGES, CULPRIT = 4096, 8, 60, 16, 5


def measure(scratch: Path, scale: float) -> None:
    size = max(round(RANKS * scale / PER_NODE), 1) * PER_NODE
    nodes = (
        NodeAnswer(f"node{first}", tuple(_rank(first + at, first, size) for at in range(PER_NODE)))
        for first in range(0, size, PER_NODE)
    )
    printed = list(map(msgspec.json.encode, nodes))
    began = time.perf_counter()
    report = report_of(Answers(tuple(msgspec.json.decode(each, type=NodeAnswer) for each in printed)))
    report_text(report), json.dumps(stacks_json(report))
    took_s = time.perf_counter() - began
    assert report.suspect and report.suspect.rank == CULPRIT
    figures.at_most(f"{size:,} stacks of {DEPTH} frames, folded into {len(report.groups)}", took_s, 1, " s")


def _rank(rank: int, node: int, size: int) -> RankStack:
    """The ranks of each pipeline stage wait at a line of their own."""
    line = 0 if rank == CULPRIT else 1 + rank * STAGES // size
    outer = [Frame(f"/env/site-packages/trainer/part{at}.py", at, f"call{at}") for at in range(DEPTH - 1)]
    stack = (*outer, Frame("/home/user/train.py", line, "main"))
    if rank == CULPRIT:
        return RankStack(rank, f"node{node}", rank, stack, "still", "host", world_size=size)
    return RankStack(rank, f"node{node}", rank, stack, "still", "collective", world_size=size)
