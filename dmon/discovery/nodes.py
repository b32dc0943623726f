"""Joins the logs of one job's nodes, whose names do not say that they belong together."""

import re
from dataclasses import dataclass

from dmon.discovery.groups import FileGroup
from dmon.discovery.peek import peek

# When one node dies, the others write their last lines within NCCL's timeout, which few set longer.
_SAME_JOB_S = 2 * 3600
# Each file is compared with each; a folder with more nameless logs than this is a sweep.
_MAX_COMPARED = 256
# Without a world size to go by, ranks of one job are taken to be within this share of each other's step.
_SAME_STEP_SHARE = 0.05


@dataclass
class _NodeLog:
    group: FileGroup
    words: list[str]
    ranks: set[int]
    world_size: int | None
    meeting: tuple[int, bytes] | None
    has_loss: bool
    last_step: int | None
    nodes: int = 1


def join_nodes(groups: list[FileGroup]) -> list[FileGroup]:
    """The text logs of one folder, with those whose ranks complement each other made one."""
    by_job: dict[tuple[str, ...], list[FileGroup]] = {}
    for group in groups:
        by_job.setdefault(group.job_ids, []).append(group)
    joined: list[FileGroup] = []
    for job_ids, alike in by_job.items():
        if not 1 < len(alike) <= _MAX_COMPARED:
            joined += alike
            continue
        runs: list[_NodeLog] = []
        for part in sorted(
            map(_part, alike),
            key=lambda part: (min(part.ranks, default=0), _is_stderr(part.group), part.words),
        ):
            fitting = [run for run in runs if _belong_together(run, part, bool(job_ids))]
            if fitting:
                _absorb(min(fitting, key=lambda run: abs(run.group.modified - part.group.modified)), part)
            else:
                runs.append(part)
        joined += [run.group for run in runs]
    return joined


def assign_declared_ranks(group: FileGroup) -> None:
    """Give each file of several the rank that it greets with, if its name gave none."""
    unranked = [member for member in group.members if member.rank is None and member.role == "log"]
    if not 1 < len(unranked) <= _MAX_COMPARED or len({member.is_stderr for member in unranked}) == len(
        unranked
    ):
        return
    for index, member in enumerate(group.members):
        if member.rank is None and member.role == "log" and len(declared := peek(member.entry).declared) == 1:
            group.members[index] = member._replace(rank=min(declared))


def _is_stderr(group: FileGroup) -> bool:
    return all(member.is_stderr for member in group.members)


def _part(group: FileGroup) -> _NodeLog:
    named = {member.rank for member in group.members if member.rank is not None}
    peeks = [peek(member.entry) for member in group.members[:2]]
    return _NodeLog(
        group,
        words=re.split(r"[._-]", group.stem),
        ranks=named.union(*(each.ranks for each in peeks)),
        world_size=next((each.world_size for each in peeks if each.world_size), None),
        meeting=next((each.rendezvous for each in peeks if each.rendezvous), None),
        has_loss=any(each.has_loss for each in peeks),
        last_step=next((each.last_step for each in peeks if each.has_loss), None),
    )


def _belong_together(run: _NodeLog, part: _NodeLog, same_job_id: bool) -> bool:
    if same_job_id and (
        _is_stderr(part.group) or _is_stderr(run.group) or not (run.has_loss and part.has_loss)
    ):
        return True
    twins = (
        len(run.words) == len(part.words)
        and sum(a != b for a, b in zip(run.words, part.words, strict=True)) <= 1
    )
    close = abs(run.group.modified - part.group.modified) < _SAME_JOB_S
    if not (twins or same_job_id) or not close or run.ranks & part.ranks:
        return False
    if run.meeting and part.meeting:
        return run.meeting == part.meeting and run.nodes < run.meeting[0]
    if not run.ranks or not part.ranks:
        return False
    if run.world_size and part.world_size:
        return run.world_size == part.world_size
    if run.has_loss and part.has_loss:
        ours, theirs = run.last_step or 0, part.last_step or 0
        return min(part.ranks) == max(run.ranks) + 1 and abs(ours - theirs) <= 2 + _SAME_STEP_SHARE * ours
    # Two jobs that each crashed on another rank look the same, unless the names count nodes.
    return [re.sub(r"\d+", "", word) for word in run.words] == [
        re.sub(r"\d+", "", word) for word in part.words
    ] and not re.search(r"run|exp|job|try|seed|v\d", run.group.stem)


def _absorb(run: _NodeLog, part: _NodeLog) -> None:
    run.group.members += part.group.members
    run.ranks |= part.ranks
    run.has_loss |= part.has_loss
    run.nodes += 1
