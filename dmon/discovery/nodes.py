"""Joins the logs of one job's nodes, whose names do not say that they belong together."""

import re
from operator import ne

from dmon.discovery.groups import FileGroup
from dmon.discovery.peek import peek

# When one node dies, the others write their last lines within NCCL's timeout, which few set longer.
_SAME_JOB_S = 2 * 3600
# Each file is compared with each; a folder with more nameless logs than this is a sweep.
_MAX_COMPARED = 256
# Without a world size to go by, ranks of one job are taken to be within this share of each other's step.
_SAME_STEP_SHARE = 0.05


class _NodeLog:
    """What the name and the two ends of a log say about its job. It grows as other nodes' logs are added."""

    def __init__(self, group: FileGroup) -> None:
        self.group, self.nodes = group, 1
        self.words = re.split(r"[._-]", group.stem)
        ends = [peek(member.entry) for member in group.members[:2]]
        self.ranks = {member.rank for member in group.members if member.rank is not None}
        self.ranks.update(*(each.ranks for each in ends))
        self.world_size = next((each.world_size for each in ends if each.world_size), None)
        self.rendezvous = next((each.rendezvous for each in ends if each.rendezvous), None)
        self.has_loss = any(each.has_loss for each in ends)
        self.last_step = next((each.last_step for each in ends if each.has_loss), None) or 0

    @property
    def is_stderr(self) -> bool:
        return all(member.is_stderr for member in self.group.members)

    def add(self, other: "_NodeLog") -> None:
        self.group.members += other.group.members
        self.ranks |= other.ranks
        self.has_loss |= other.has_loss
        self.nodes += 1


def join_nodes(groups: list[FileGroup]) -> list[FileGroup]:
    """The text logs of one folder, with those whose ranks complement each other made one."""
    by_job: dict[tuple[str, ...], list[FileGroup]] = {}
    for group in groups:
        by_job.setdefault(group.job_ids, []).append(group)
    return [group for same_job_id in by_job.values() for group in _joined(same_job_id)]


def _joined(groups: list[FileGroup]) -> list[FileGroup]:
    if not 1 < len(groups) <= _MAX_COMPARED:
        return groups
    runs: list[_NodeLog] = []
    for part in sorted(map(_NodeLog, groups), key=lambda p: (min(p.ranks, default=0), p.is_stderr, p.words)):
        if fitting := [run for run in runs if _belong_together(run, part)]:
            min(fitting, key=lambda run: abs(run.group.modified - part.group.modified)).add(part)
        else:
            runs.append(part)
    return [run.group for run in runs]


def assign_declared_ranks(group: FileGroup) -> None:
    """Where several files of one stream have no rank in their names, give each the rank that it declares."""
    streams = [member.is_stderr for member in group.members if member.rank is None]
    if len(set(streams)) < len(streams) <= _MAX_COMPARED:
        for index, member in enumerate(group.members):
            if member.rank is None and len(declared := peek(member.entry).declared) == 1:
                group.members[index] = member._replace(rank=min(declared))


def _belong_together(run: _NodeLog, part: _NodeLog) -> bool:
    has_job_id, both_train = bool(run.group.job_ids), run.has_loss and part.has_loss
    if has_job_id and (part.is_stderr or run.is_stderr or not both_train):
        return True
    similar_names = len(run.words) == len(part.words) and sum(map(ne, run.words, part.words)) <= 1
    close = abs(run.group.modified - part.group.modified) < _SAME_JOB_S
    if not (similar_names or has_job_id) or not close or run.ranks & part.ranks:
        return False
    if run.rendezvous and part.rendezvous:
        return run.rendezvous == part.rendezvous and run.nodes < run.rendezvous[0]
    if not run.ranks or not part.ranks:
        return False
    if run.world_size and part.world_size:
        return run.world_size == part.world_size
    if both_train:
        in_step = abs(run.last_step - part.last_step) <= 2 + _SAME_STEP_SHARE * run.last_step
        return in_step and min(part.ranks) == max(run.ranks) + 1
    # Two jobs that each crashed on another rank look the same, unless the names count nodes.
    ours, theirs = ([re.sub(r"\d+", "", word) for word in each.words] for each in (run, part))
    return ours == theirs and not re.search(r"run|exp|job|try|seed|v\d", run.group.stem)
