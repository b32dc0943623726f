"""Gives the output of Slurm or torchrun to the run whose ranks have files of their own."""

import re
from collections import defaultdict
from pathlib import Path

from dmon.discovery.groups import FileGroup
from dmon.discovery.peek import peek, read_ends
from dmon.discovery.torchrun import is_torchrun_tree
from dmon.discovery.walk import entry_at


def join_launchers(groups: list[FileGroup], root: Path) -> list[FileGroup]:
    """Such output becomes that run's evidence, and is no run itself."""
    by_job: dict[str, list[FileGroup]] = defaultdict(list)
    for group in groups:
        for job_id in set(group.job_ids) if group.is_harness else ():
            by_job[job_id].append(group)
    trees = [group for group in groups if is_torchrun_tree(group)]
    kept = []
    for group in groups:
        owners = by_job.get(group.job_ids[0], []) if group.is_text and group.job_ids else []
        if not owners and group.is_text and group not in trees:
            owners = _trees_launched_in(group, trees)
        for owner in owners:
            owner.add_evidence([member.entry for member in group.members])
            owner.job_ids = owner.job_ids or group.job_ids
        if not owners:
            kept.append(group)
    # Slurm writes its file where sbatch was run, which is usually just above the logs.
    for job_id, owners in by_job.items():
        for above in (root.resolve().parent, root.resolve().parent.parent):
            for owner in owners if re.fullmatch(r"[\d_]+", job_id) else ():
                outside = (entry_at(above / f"slurm-{job_id}.{stream}") for stream in ("out", "err"))
                owner.add_evidence([entry for entry in outside if entry])
    return kept


def _trees_launched_in(group: FileGroup, trees: list[FileGroup]) -> list[FileGroup]:
    """The folders of torchrun's per-rank logs whose launcher printed into this group's files."""
    if not (below := [tree for tree in trees if tree.folder.is_relative_to(group.folder)]):
        return []
    text = b"".join(end for member in group.members[:2] for end in read_ends(member.entry))
    if len(below) == 1 and b"torch/distributed" in text and not peek(group.members[0].entry).has_loss:
        return below
    nodes = {tree: {member.entry.path.parent.parent.parent.name for member in tree.members} for tree in below}
    return [tree for tree in below if any(bytes(Path(name, "attempt_")) in text for name in nodes[tree])]
