"""Joins what a job's logs say of its processes: ranks, tasks, pids, pods, addresses and hosts."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import PurePath
from typing import TypeAlias

from dmon.health.failure.nodes import MAX_NODE_SIZE, hosts_of_nodes, node_size, pod_numbers, spans
from dmon.words import short_host
from parsers.events import MAX_RANKS
from parsers.failures.finding import Finding
from parsers.failures.locations import ProcessLocation

Hosts: TypeAlias = dict[int, str | None]
# The lines of one file that have one label of srun's, or none.
_Stream: TypeAlias = tuple[str, int | None]


def _short(host: str) -> str:
    return host if re.fullmatch(r"[\d.]+", host) else short_host(host)


def same_host(one: str, other: str | None) -> bool:
    """Names are compared without their domain, and addresses whole."""
    return _short(one) == _short(other or "")


def _is_sruns(finding: Finding) -> bool:
    return finding.summary.startswith("srun")


def _tasks_named(finding: Finding) -> Iterator[int]:
    """srun reports on tasks that end alike together, as in `tasks 0-2,5`."""
    for first, last in re.findall(r"(\d{1,7})(?:-(\d{1,7}))?", finding.facts.get("tasks", "")):
        yield from range(int(first), int(last or first) + 1)[:MAX_NODE_SIZE]


def _most_ended_together(exits: list[Finding]) -> int:
    """A torchrun ends its other ranks and then reports the one that failed, in lines that bear its pid."""
    ended: defaultdict[str, set[int | None]] = defaultdict(set)
    most = 0
    for each in exits:
        if agent := each.facts.get("agent"):
            ended[agent].add(each.pid)
            if each.role == "exit":
                most = max(most, len(ended.pop(agent)))
    return most


class RankMap:
    """Where each rank of a job ran.

    Every line that names a process in two ways ties those names together. A process that is named in any of
    them is the rank that they lead to, if that is only one, and it is on no other host.
    """

    def __init__(
        self, findings: list[Finding], places: list[ProcessLocation], hosts: Hosts, world_size: int | None
    ) -> None:
        self.world_size = world_size or max((place.world_size or 0 for place in places), default=0) or None
        self._host_at = {place.address: place.host for place in places if place.address and place.host}
        self._spelling: dict[str, str] = {}
        self._host_of: dict[int, str] = {}
        self._host_of_task: dict[int, str] = {}
        self._task_of: dict[int, int] = {}
        self._ranks_of_pid: defaultdict[int, set[int]] = defaultdict(set)
        for rank, host in hosts.items():
            self._tie(rank, host)
        for place in places:
            # NCCL also numbers the ranks of smaller groups, from 0.
            is_global = place.world_size in (None, self.world_size)
            self._tie(place.rank if is_global else None, place.host, place.pid, place.task)
        for each in findings:
            self._tie(each.rank, each.host, each.pid, each.task)
            for task in _tasks_named(each):
                self._tie(None, each.host, task=task)
        self._highest_rank = max([*self._host_of, *hosts, *(f.rank or 0 for f in findings)], default=0)
        self._labelled = any(each.task is not None and not _is_sruns(each) for each in findings)
        self._tasks_are_ranks = self._are_tasks_ranks(findings)
        # For each stream that one torchrun wrote: the rank of its local rank 0, and its host.
        self._launchers: dict[_Stream, tuple[int, str | None]] = {}
        self._first_on: dict[str | None, int] = {}
        self._complete(self._learn_launchers(findings))
        for place in places:
            if (
                place.local_rank is not None
                and (first := self._first_on.get(self._name(place.host))) is not None
            ):
                self._tie(first + place.local_rank, place.host, place.pid)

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
        peer = self._host_at.get(peer, peer)
        if _short(peer) in self._spelling:
            return self._spelling[_short(peer)]
        if not peer[:1].isalpha() or peer.startswith("localhost"):
            return None
        return next((host for short, host in self._spelling.items() if peer.startswith(f"{short}-")), peer)

    def ranks_on(self, host: str) -> list[int]:
        return sorted(rank for rank, its in self._host_of.items() if same_host(host, its))

    def is_one_node(self, ranks: list[int]) -> bool:
        """Whether these are all the ranks of one node, whose name may be unknown."""
        if host := self.host_of_all(ranks):
            return self.ranks_on(host) == ranks
        size = self._node_size
        return bool(
            size and ranks and ranks[0] % size == 0 and ranks == list(range(ranks[0], ranks[0] + size))
        )

    def may_be_local(self, rank: int, local_rank: int | None) -> bool:
        return local_rank is None or self._node_size is None or rank % self._node_size == local_rank

    def rank_of_pid(self, pid: int | None, host: str | None) -> int | None:
        """Containers give the same pids on every node."""
        known = self._ranks_of_pid.get(pid or 0, ())
        ranks = [rank for rank in known if host is None or self.host_of(rank) in (None, host)]
        return ranks[0] if len(ranks) == 1 else None

    def with_global_rank(self, finding: Finding) -> Finding:
        """The finding with its global rank and its host, where the log shows them."""
        rank, task, local = finding.rank, finding.task, finding.local_rank
        first, launchers_host = self._launchers.get((finding.file, task), (None, None))
        host = self._name(finding.host)
        if host is None and task is not None:
            host = self._host_of_task.get(task)
        if host is None and finding.role == "hint":
            host = self._host_in(PurePath(finding.file).name)
        if rank is None:
            rank = self.rank_of_pid(finding.pid, host)
        if rank is None and local is not None:
            first = self._first_on.get(host, first if host in (None, launchers_host) else None)
            if first is not None:
                rank = first + local
            elif ("terminated with" in finding.summary or "spawned" in finding.facts) and len(
                self._spelling
            ) <= 1:
                rank = local  # torch.multiprocessing.spawn, on what seems to be the only host.
        # srun's own lines name a task even where no line is labelled, and then nothing shows what a task is.
        is_plausible = self._labelled or 0 < (task or 0) <= self._highest_rank
        if rank is None and self._tasks_are_ranks and is_plausible:
            rank = task
        return replace(finding, rank=rank, host=host or self.host_of(rank))

    def _host_in(self, name: str) -> str | None:
        """The host after which a file is named, as in `dmesg-node7.txt`."""
        found = [
            h
            for short, h in self._spelling.items()
            if short in name and re.search(rf"(?<![^._-]){re.escape(short)}[._]", name)
        ]
        return found[0] if len(found) == 1 else None

    def _name(self, host: str | None) -> str | None:
        """One spelling for each host: the first that the logs give."""
        if not host:
            return None
        host = self._host_at.get(host, host)
        return self._spelling.setdefault(_short(host), host)

    def _tie(
        self, rank: int | None, host: str | None, pid: int | None = None, task: int | None = None
    ) -> None:
        host = self._name(host)
        if task is not None and host:
            self._host_of_task.setdefault(task, host)
        if rank is None or not 0 <= rank < MAX_RANKS:
            return
        if host:
            self._host_of.setdefault(rank, host)
        if pid:
            self._ranks_of_pid[pid].add(rank)
        if task is not None:
            self._task_of.setdefault(rank, task)

    def _are_tasks_ranks(self, findings: list[Finding]) -> bool:
        """Not where a task is a launcher, differs from its rank, or lives on though that rank raised."""
        raised = {each.rank for each in findings if each.role == "own"} - {None}
        failed = {task for each in findings if _is_sruns(each) for task in (each.task, *_tasks_named(each))}
        if raised and failed and not raised & failed:
            return False
        return all(rank == task for rank, task in self._task_of.items()) and not any(
            each.local_rank is not None
            or each.cause == "ended_by_launcher"
            or (each.role == "exit" and each.task is not None and not _is_sruns(each))
            for each in findings
        )

    def _learn_launchers(self, findings: list[Finding]) -> int:
        """Returns how many ranks a node has at least: a torchrun names all that it ends or that fail."""
        exits: defaultdict[_Stream, list[Finding]] = defaultdict(list)
        for each in findings:
            if each.role == "exit" or each.cause == "ended_by_launcher":
                exits[each.file, None if _is_sruns(each) and not self._labelled else each.task].append(each)
        at_least = 1 + max((each.local_rank or 0 for each in findings), default=0)
        for stream, its in exits.items():
            at_least = max(at_least, _most_ended_together(its))
            entries = [
                (f, f.rank - f.local_rank) for f in its if f.rank is not None and f.local_rank is not None
            ]
            nodes = {(first, self._name(entry.host)) for entry, first in entries}
            self._first_on |= {host: first for first, host in nodes if host and first >= 0}
            # A torchrun can die before its summary. Only a second report of a failure, srun, or the agents'
            # own pids then show that the lines are of two.
            reported = {each.pid for each in its if each.local_rank is not None}
            hosts = {self._name(each.host) for each in its if each.host}
            agents = {each.facts["agent"] for each in its if "agent" in each.facts}
            if len(nodes) == len(hosts) == 1 >= len(agents) and reported <= {
                entry.pid for entry, _ in entries
            }:
                self._launchers[stream] = nodes.pop()
                at_least = max(at_least, len({each.pid for each in its} - {None}))
        return min(at_least, MAX_NODE_SIZE)

    def _complete(self, at_least: int) -> None:
        """Gives a host to the ranks that no line ties to one."""
        # The same pids on several nodes, or nodes of different sizes, must not carry a block too far.
        for host, first in sorted(self._first_on.items(), key=lambda node: -node[1]):
            for rank in range(first, min(first + at_least, self.world_size or MAX_RANKS)):
                self._tie(rank, host)
        for rank, task in self._task_of.items():
            self._tie(rank, self._host_of_task.get(task))
        are_ranks = self._tasks_are_ranks and (
            self._labelled or len(self._host_of_task) > len(self._spelling)
        )
        for task, host in self._host_of_task.items() if are_ranks else ():
            self._tie(task, host)
        by_host, by_task = spans(self._host_of), spans({} if self._tasks_are_ranks else self._task_of)
        self._node_size: int | None = None
        if by_host is None or by_task is None:
            return
        for node, span in by_host.items():
            self._host_of |= dict.fromkeys(span, str(node))
        tasks = 1 if self._tasks_are_ranks else 1 + max(self._host_of_task, default=0)
        at_most = (self.world_size or MAX_RANKS) // max(tasks, len(by_host))
        firsts = [*self._first_on.values(), self.world_size or 0]
        self._node_size = size = node_size(firsts, [by_host, by_task], at_least, at_most)
        if size is None:
            return
        known = {rank // size: host for rank, host in self._host_of.items()}
        known |= {
            r // size: self._host_of_task[t] for r, t in self._task_of.items() if t in self._host_of_task
        }
        named = set(self._spelling.values())
        numbered = pod_numbers(named) or ({} if are_ranks else self._host_of_task)
        count = self.world_size // size if self.world_size else None
        for number, host in hosts_of_nodes(known, numbered, named, count).items():
            self._first_on.setdefault(host, number * size)
            for rank in range(number * size, min(number * size + size, self.world_size or MAX_RANKS)):
                self._tie(rank, host)
