"""Picks a job's processes on this node: by a pid, by the log that they write, or by their Slurm job."""

import os
import re
from collections.abc import Iterator

from dmon.stacks.processes import Process, ProcessTree, link, read
from dmon.stacks.rank_variables import job_key, read_rank
from dmon.stacks.values import Request, Selector


def members(tree: ProcessTree, request: Request) -> list[Process]:
    selector, this = request.selector, tree.by_pid[os.getpid()]
    if selector.pid is not None:
        roots = [each for each in tree if each.pid == selector.pid]
    elif selector.job is not None:
        roots = [each for each in tree if _is_in_job(each, selector)]
    else:
        # In a batch script, dmon and the shell above it write to the job's output too.
        others = set(tree) - {this, *tree.ancestors(this)}
        writers = _writers(others, set(selector.files))
        roots = [*writers, *(peer for writer in writers for peer in _peers(tree, writer))]
    found = {each for root in roots for each in (root, *tree.descendants(root.pid))} - {this}
    here = (each for each in found if not (request.through_srun and _is_on_another_node(each)))
    return sorted(here, key=lambda each: each.pid)


def _is_in_job(process: Process, selector: Selector) -> bool:
    if selector.steps and process.variables.get("SLURM_STEP_ID") not in selector.steps:
        return False
    # What DeepSpeed starts through ssh has none of Slurm's variables, and is adopted into the job's cgroup.
    in_cgroup = re.search(rf"/job_{selector.job}(?:/|$)", read(process.pid, "cgroup"), re.MULTILINE)
    return process.variables.get("SLURM_JOB_ID") == selector.job or bool(in_cgroup)


def _is_on_another_node(process: Process) -> bool:
    """Nodes and clusters can share a kernel. Either sign alone may be a container's or a copied variable."""
    own = {name: os.environ.get(name) for name in ("SLURMD_NODENAME", "SLURM_CONF")}
    has_other_name = any(process.variables.get(name, value) != value for name, value in own.items())
    return has_other_name and link(process.pid, "ns/uts") != link(os.getpid(), "ns/uts")


def _writers(processes: set[Process], targets: set[str]) -> list[Process]:
    """Those that write these files, and those whose output reaches them through `tee` and its like."""
    writers = {each for each in processes if each.writes(targets)}
    inputs = (each.files.get(0, "") for each in writers if not each.has_torch)
    pipes = {target for target in inputs if target.startswith("pipe:")}
    return [*writers, *(_writers(processes - writers, pipes) if pipes else ())]


def _peers(tree: ProcessTree, writer: Process) -> Iterator[Process]:
    """Often only rank 0 writes the log. The other ranks are below its launcher."""
    own, key = read_rank(writer.variables).identity, job_key(writer.variables)
    if own is None and not writer.has_group:
        return
    above = (
        each for each in tree.ancestors(writer) if own is None or read_rank(each.variables).identity != own
    )
    launcher = next(above, None)
    # A parent with torch is a launcher. Any other may be a shell that has started several jobs.
    if launcher and launcher.has_torch:
        yield launcher
    elif launcher and own is not None and any(key):
        yield from (each for each in tree.descendants(launcher.pid) if job_key(each.variables) == key)
