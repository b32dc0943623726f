"""Maps Slurm tasks, local ranks, pids and addresses to global ranks and hosts."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeAlias

from dmon.words import short_host
from parsers.events import MAX_RANKS
from parsers.failures.finding import Finding
from parsers.failures.locations import ProcessLocation

Hosts: TypeAlias = dict[int, str | None]


def same_host(one: str, other: str | None) -> bool:
    """Names are compared without their domain, and addresses whole."""
    return one == other or (one[:1].isalpha() and short_host(one) == short_host(other or ""))


class RankMap:
    """Where each rank of a job ran, as far as the ranks' start-up lines and the launchers' reports show."""

    def __init__(
        self, findings: list[Finding], places: list[ProcessLocation], hosts: Hosts, world_size: int | None
    ) -> None:
        self.world_size = world_size or max((place.world_size or 0 for place in places), default=0) or None
        self._host_of = {rank: host for rank, host in hosts.items() if host}
        self._host_at = {place.address: place.host for place in places if place.address}
        self._rank_of_pid: dict[int, int] = {}
        # NCCL also numbers the ranks of smaller groups, from 0.
        for place in (place for place in places if place.world_size in (None, self.world_size)):
            self._learn(place.rank, place.host, place.pid)
        # For each torchrun, known by its file and task: the rank of its local rank 0, and its host.
        self._nodes: dict[tuple[str, int | None], set[tuple[int, str | None]]] = {}
        for each in findings:
            self._learn(each.rank, each.host, each.pid)
            if each.role == "exit" and each.rank is not None and each.local_rank is not None:
                first = each.rank - each.local_rank
                self._nodes.setdefault((each.file, each.task), set()).add((first, each.host))
                for rank in range(max(first, each.rank - 1024), each.rank):
                    self._learn(rank, each.host, None)
        self._forget_shared_files(findings)
        self._learn_single_node(findings)
        # Where a task is a launcher, or a line's task and rank differ, tasks are not ranks.
        self._tasks_are_ranks = not any(
            each.local_rank is not None
            or each.cause == "ended_by_launcher"
            or (each.task is not None and each.rank not in (None, each.task))
            or (each.role == "exit" and each.task is not None and not each.summary.startswith("srun"))
            for each in findings
        )
        self._labelled = any(f.task is not None and not f.summary.startswith("srun") for f in findings)
        self._host_of_task = {f.task: f.host for f in findings if f.task is not None and f.host}
        self._highest_rank = max([*self._host_of, *hosts, *(f.rank or 0 for f in findings)], default=0)

    @property
    def ranks(self) -> range:
        """All that there are, or at least all up to the highest that was seen."""
        return range(min(max(self.world_size or 0, self._highest_rank + 1), MAX_RANKS))

    def host_of(self, rank: int | None) -> str | None:
        return None if rank is None else self._host_of.get(rank)

    def host_of_all(self, ranks: Iterable[int]) -> str | None:
        """The host of these ranks, if they are all on one."""
        hosts = set(map(self.host_of, ranks))
        return hosts.pop() if len(hosts) == 1 else None

    def host_named(self, peer: str) -> str | None:
        """The host behind an address or an interface's name, such as `node7-ib`."""
        if not peer[:1].isalpha():
            return self._host_at.get(peer)
        known = [host for host in self._host_of.values() if peer.startswith(f"{short_host(host)}-")]
        return peer if peer in self._host_of.values() else next(iter(known), peer)

    def ranks_on(self, host: str) -> list[int]:
        return [rank for rank, its in self._host_of.items() if same_host(host, its)]

    def with_global_rank(self, finding: Finding) -> Finding:
        """The finding with its global rank and its host, where the log shows them."""
        rank, task = finding.rank, finding.task
        nodes = self._nodes.get((finding.file, task), set())
        first, node_host = next(iter(nodes)) if len(nodes) == 1 else (None, None)
        if rank is None and finding.pid is not None:
            rank = self._rank_of_pid.get(finding.pid)
        if rank is None and finding.local_rank is not None and first is not None:
            rank = first + finding.local_rank
        elif rank is None and "terminated with" in finding.summary and len(set(self._host_of.values())) <= 1:
            rank = finding.local_rank  # torch.multiprocessing.spawn, on what seems to be the only host.
        # srun's own lines name a task even where no line is labelled, and then nothing shows what a task is.
        is_plausible = self._labelled or 0 < (task or 0) <= self._highest_rank
        if rank is None and self._tasks_are_ranks and is_plausible:
            rank = task
        host = finding.host or self.host_of(rank)
        if not host and task is not None:
            host = node_host or self._host_of_task.get(task)
        return replace(finding, rank=rank, host=host)

    def _forget_shared_files(self, findings: list[Finding]) -> None:
        """A torchrun can die before its summary. Its unlabelled lines then look like those of the one that
        did print a summary, and only a second report of a failure, or srun, shows that there were two.
        """
        for (file, task), nodes in list(self._nodes.items()):
            exits = [each for each in findings if each.role == "exit" and each.file == file]
            summarised = {None, *(each.pid for each in exits if each.rank is not None)}
            reported = {each.pid for each in exits if each.task == task and each.local_rank is not None}
            hosts = {each.host for each in exits if each.host and task is None}
            if reported - summarised or not all(any(same_host(h, its) for _, its in nodes) for h in hosts):
                del self._nodes[file, task]

    def _learn_single_node(self, findings: list[Finding]) -> None:
        """The only torchrun names every process that it ends or that fails, and all those are on its host."""
        if len(self._nodes) == 1 and len(node := next(iter(self._nodes.values()))) == 1:
            (first, host), *_ = node
            pids = {f.pid for f in findings if f.role == "exit" or f.cause == "ended_by_launcher"} - {None}
            for rank in range(first, first + len(pids)):
                self._learn(rank, host, None)

    def _learn(self, rank: int | None, host: str | None, pid: int | None) -> None:
        if rank is not None and host:
            self._host_of.setdefault(rank, host)
        if rank is not None and pid:
            self._rank_of_pid[pid] = rank
