"""Joins the folders that one job's nodes write under `torchrun --log-dir`, and numbers their ranks.

Each node's torchrun makes `RDZVID_RANDOM/attempt_N/LOCAL_RANK/`, so every node has a rank 0 of its own.
"""

import re
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from dmon.discovery.groups import FileGroup
from dmon.discovery.peek import peek

_NODE_FOLDER = re.compile(r"(?P<id>.+)_[a-z0-9_]{8}")
# The id of every job that was given none.
_NO_ID = "none"
# Nodes make their workers' folders right after the rendezvous, which they leave together.
_SAME_START_S = 30.0
# A file server may round its times.
_ROUNDING_S = 2.0
# Files that are read to find a node's ranks. Any worker's traceback names its rank.
_MAX_PEEKS = 32
# Among this few runs, a node's folder that lies alone is read for its ranks too.
_FEW_RUNS = 16


class _Node:
    """One torchrun's folder."""

    def __init__(self, group: FileGroup) -> None:
        self.group = group
        self.size = max(member.rank or 0 for member in group.members) + 1
        self.started = min(member.entry.modified for member in group.members)
        with suppress(OSError):
            self.started = min(self.started, (group.folder / "attempt_0").stat().st_mtime)

    @cached_property
    def first_rank(self) -> int | None:
        """The global rank of its local rank 0, if a worker printed its own."""
        written = [member for member in self.group.members if member.entry.size]
        for member in sorted(written, key=lambda each: (-each.attempt, not each.is_stderr))[:_MAX_PEEKS]:
            ranks = peek(member.entry).ranks
            if len(ranks) == 1 and min(ranks) >= (member.rank or 0):
                return min(ranks) - (member.rank or 0)
        return None

    @property
    def ranks(self) -> set[int]:
        return set() if self.first_rank is None else set(range(self.first_rank, self.first_rank + self.size))


def is_torchrun_tree(group: FileGroup) -> bool:
    return group.members[0].entry.path.parent.parent.name.startswith("attempt_")


def join_torchrun_nodes(groups: list[FileGroup]) -> list[FileGroup]:
    """The groups, with the folders of one job's nodes made one."""
    by_id: dict[tuple[Path, str, str], list[FileGroup]] = defaultdict(list)
    joined = []
    for group in groups:
        if is_torchrun_tree(group) and (found := _NODE_FOLDER.fullmatch(group.folder.name)):
            by_id[group.folder.parent, found["id"], group.stem].append(group)
        else:
            joined.append(group)
    for (_, job_id, _), same_id in by_id.items():
        jobs: list[list[_Node]] = []
        for node in sorted(map(_Node, same_id), key=lambda each: (each.started, each.group.folder)):
            if jobs and _is_of_job(node, jobs[-1], has_id=job_id != _NO_ID):
                jobs[-1].append(node)
            else:
                jobs.append([node])
        joined += [_as_one(job) if len(job) > 1 or len(groups) <= _FEW_RUNS else job[0].group for job in jobs]
    return joined


def _is_of_job(node: _Node, job: list[_Node], has_id: bool) -> bool:
    """An id is often used again, by the next job or by one that is requeued."""
    last_write = max(each.group.modified for each in job)
    taken = set().union(*(each.ranks for each in job))
    if node.ranks & taken:
        return False
    at_once = node.started <= min(job[0].started + _SAME_START_S, last_write + _ROUNDING_S)
    has_several_nodes = any(each.first_rank for each in (node, *job))
    ranks_fit = bool(node.ranks and taken) and node.started <= last_write + _SAME_START_S
    return ranks_fit or (at_once and (has_id or has_several_nodes))


def _as_one(job: list[_Node]) -> FileGroup:
    job = sorted(job, key=lambda node: node.group.folder)
    taken = set().union(*(node.ranks for node in job))
    # Where only one node prints the loss, that is nearly always the first.
    unknown = sorted((node for node in job if node.first_rank is None), key=lambda node: not _has_loss(node))
    first = 0
    for node in unknown:
        while not taken.isdisjoint(range(first, first + node.size)):
            first += 1
        node.first_rank, first = first, first + node.size
    group = job[0].group
    group.members = [
        member._replace(rank=(node.first_rank or 0) + (member.rank or 0))
        for node in job
        for member in node.group.members
    ]
    if len(unknown) > 1:
        group.notices = (
            f"{len(unknown)} of the job's {len(job)} nodes print no global rank. Their ranks are numbered by"
            " folder, which may not be the job's own order.",
        )
    return group


def _has_loss(node: _Node) -> bool:
    return any(peek(member.entry).has_loss for member in node.group.members if not member.rank)
