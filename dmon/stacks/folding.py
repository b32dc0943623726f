"""Folds the ranks' stacks into a report."""

from collections import defaultdict
from collections.abc import Iterable

from dmon import words
from dmon.stacks.places import BUSY_PCT, IDLE_PCT
from dmon.stacks.suspect import judge
from dmon.stacks.values import DISK_WAIT, STOPPED, Answers, RankStack, StackReport, Suspect

# Far above any job's size. A larger WORLD_SIZE is a mistake.
MOST_RANKS = 1 << 20
# Findings list the GPUs of this many nodes.
MOST_GPU_LINES = 8


def report_of(answers: Answers) -> StackReport:
    ranks = [rank for node in answers.nodes for rank in node.ranks]
    absent = _absent(ranks, answers)
    suspect, headline = judge(ranks, absent, answers) if ranks else (None, "No rank could be looked at.")
    return StackReport("processes", headline, suspect, fold(ranks, suspect), _findings(answers, absent))


def findings_of(answers: Answers) -> tuple[str, ...]:
    """What could not be seen, and why."""
    return _findings(answers, _absent([rank for node in answers.nodes for rank in node.ranks], answers))


def fold(ranks: Iterable[RankStack], suspect: Suspect | None) -> tuple[tuple[RankStack, ...], ...]:
    """The suspect alone comes first, then the ranks that wait for nobody, then the smaller groups."""
    groups = defaultdict(list)
    for rank in sorted(ranks, key=lambda each: (each.rank is None, each.rank, each.host, each.pid)):
        is_suspect = suspect is not None and (rank.host, rank.pid) == (suspect.host, suspect.pid)
        groups[not is_suspect, rank.stack, rank.launch, _condition(rank)].append(rank)
    ordered = sorted(
        groups.items(), key=lambda group: (group[0][0], group[1][0].place != "host", len(group[1]))
    )
    return tuple(tuple(same) for _, same in ordered)


def _condition(rank: RankStack) -> object:
    """What must be equal besides the stack. Without one, that is all that /proc and the driver show."""
    workers = frozenset((worker.stack, worker.state == STOPPED) for worker in rank.workers)
    if rank.stack:
        return rank.motion, rank.place, rank.state in (STOPPED, DISK_WAIT) and rank.state, workers
    busy = (
        None if rank.gpu_util_pct is None else (rank.gpu_util_pct >= IDLE_PCT, rank.gpu_util_pct >= BUSY_PCT)
    )
    return rank.motion, rank.problem, rank.state, rank.wchan, busy


def _absent(ranks: list[RankStack], answers: Answers) -> dict[int, str | None]:
    present, sizes = {rank.rank for rank in ranks}, {rank.world_size for rank in ranks}
    size = sizes.pop() if len(sizes) == 1 else None
    if None in present or not size or size > MOST_RANKS:
        return {}
    hosts = {rank: node.host for node in answers.nodes for rank in node.vanished}
    return {rank: hosts.get(rank) for rank in range(size) if rank not in present}


def _findings(answers: Answers, absent: dict[int, str | None]) -> tuple[str, ...]:
    found = []
    if answers.silent:
        found.append(
            f"{words.hosts_phrase(answers.silent)} did not answer in {words.duration(answers.limit_s)}."
        )
    for cause, hosts in _by_text(answers.failed).items():
        found.append(f"dmon could not look at {words.hosts_phrase(hosts)}: {cause.rstrip('.')}.")
    if absent:
        found.append(f"No process was found for {words.ranks_phrase(absent)}.")
    forbidden = [node for node in answers.nodes if node.ptrace_advice]
    for advice, hosts in _by_text((node.host, node.ptrace_advice or "") for node in forbidden).items():
        found.append(
            f"ptrace is forbidden on {words.hosts_phrase(hosts)}, so py-spy cannot read stacks. {advice}"
        )
    # In a container the driver does not tell which process uses which GPU.
    unmatched = [node for node in forbidden if node.gpus and all(r.gpu_util_pct is None for r in node.ranks)]
    for node in sorted(unmatched, key=lambda each: min(pct for _, pct in each.gpus))[:MOST_GPU_LINES]:
        found.append(f"On {node.host}, {', '.join(f'GPU {at} is {pct:.0f}% busy' for at, pct in node.gpus)}.")
    return tuple(found)


def _by_text(hosts_and_texts: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    hosts = defaultdict(list)
    for host, text in hosts_and_texts:
        hosts[text].append(host)
    return hosts
