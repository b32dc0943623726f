"""Who is who in a job: turns tasks, local ranks, pids and addresses into global ranks and hosts."""

from collections.abc import Iterable
from dataclasses import replace

from parsers.failures.finding import Finding
from parsers.failures.locations import ProcessLocation


def same_host(one: str, other: str | None) -> bool:
    """Slurm gives a host's short name where torchrun gives its full one."""
    is_name = one[:1].isalpha()
    return one == other or (is_name and other is not None and one.split(".")[0] == other.split(".")[0])


class RankMap:
    def __init__(
        self,
        clues: list[Finding],
        places: Iterable[ProcessLocation],
        hosts: dict[int, str | None],
        world_size: int | None,
    ) -> None:
        places = list(places)
        self.world_size = world_size or max((place.world_size or 0 for place in places), default=0) or None
        self._host_of = {rank: host for rank, host in hosts.items() if host}
        self._host_at = {place.address: place.host for place in places if place.address}
        self._rank_of_pid: dict[int, int] = {}
        # NCCL also numbers the ranks of smaller groups, from 0.
        for place in (place for place in places if place.world_size in (None, self.world_size)):
            self._learn(place.rank, place.host, place.pid)
        # For each torchrun, known by its file and task: the rank of its local rank 0, and its host.
        self._nodes: dict[tuple[str, int | None], set[tuple[int, str | None]]] = {}
        for clue in clues:
            self._learn(clue.rank, clue.host, clue.pid)
            if clue.role == "exit" and clue.rank is not None and clue.local_rank is not None:
                first = clue.rank - clue.local_rank
                self._nodes.setdefault((clue.file, clue.task), set()).add((first, clue.host))
                for rank in range(max(first, clue.rank - 1024), clue.rank):
                    self._learn(rank, clue.host, None)
        self._forget_shared_files(clues)
        self._learn_single_node(clues)
        # Where a task is a launcher, or a line's task and rank differ, tasks are no ranks.
        self._tasks_are_ranks = not any(
            clue.local_rank is not None
            or clue.cause == "ended_by_launcher"
            or (clue.task is not None and clue.rank not in (None, clue.task))
            or (clue.role == "exit" and clue.task is not None and not clue.summary.startswith("srun"))
            for clue in clues
        )
        self._labelled = any(clue.task is not None and not clue.summary.startswith("srun") for clue in clues)
        self._host_of_task = {clue.task: clue.host for clue in clues if clue.task is not None and clue.host}
        self._highest_rank = max([*self._host_of, *hosts, *(clue.rank or 0 for clue in clues)], default=0)

    @property
    def ranks(self) -> range:
        """All that there are, or at least all up to the highest that was seen."""
        return range(min(max(self.world_size or 0, self._highest_rank + 1), 1 << 20))

    def host_of(self, rank: int | None) -> str | None:
        return None if rank is None else self._host_of.get(rank)

    def host_named(self, peer: str) -> str | None:
        """The host behind an address or an interface's name, such as `node7-ib`."""
        if not peer[:1].isalpha():
            return self._host_at.get(peer)
        known = [host for host in self._host_of.values() if peer.startswith(f"{host.split('.')[0]}-")]
        return peer if peer in self._host_of.values() else next(iter(known), peer)

    def ranks_on(self, host: str) -> list[int]:
        return [rank for rank, its in self._host_of.items() if same_host(host, its)]

    def placed(self, clue: Finding) -> Finding:
        """The clue with its global rank and its host, where the log tells them."""
        rank, host = clue.rank, clue.host
        nodes = self._nodes.get((clue.file, clue.task), set())
        first, node_host = next(iter(nodes)) if len(nodes) == 1 else (None, None)
        if rank is None and clue.pid is not None:
            rank = self._rank_of_pid.get(clue.pid)
        if rank is None and clue.local_rank is not None and first is not None:
            rank = first + clue.local_rank
        elif rank is None and "terminated with" in clue.summary and len(set(self._host_of.values())) <= 1:
            rank = clue.local_rank  # torch.multiprocessing.spawn, on what seems to be the only host.
        if rank is None and clue.task is not None and self._is_rank(clue):
            rank = clue.task
        host = host or self.host_of(rank) or (node_host if clue.task is not None else None)
        return replace(
            clue, rank=rank, host=host or self._host_of_task.get(-1 if clue.task is None else clue.task)
        )

    def _is_rank(self, clue: Finding) -> bool:
        """srun's own lines name a task even where no line is labelled, and then nothing shows what
        a task is.
        """
        return self._tasks_are_ranks and (self._labelled or self._highest_rank >= (clue.task or 0) > 0)

    def _forget_shared_files(self, clues: list[Finding]) -> None:
        """A torchrun can die before its summary. Its unlabelled lines then look like those of the one that
        did print a summary, and only a second report of a failure, or srun, shows that there were two.
        """
        for (file, task), nodes in list(self._nodes.items()):
            exits = [clue for clue in clues if clue.role == "exit" and clue.file == file]
            summarised = {clue.pid for clue in exits if clue.rank is not None}
            unsummarised = any(
                c.task == task and c.local_rank is not None and c.pid not in (None, *summarised)
                for c in exits
            )
            elsewhere = task is None and any(
                c.host and not any(same_host(c.host, host) for _, host in nodes) for c in exits
            )
            if unsummarised or elsewhere:
                del self._nodes[file, task]

    def _learn_single_node(self, clues: list[Finding]) -> None:
        """The only torchrun names every process that it ends or that fails, and all those are on its host."""
        if len(self._nodes) == 1 and len(node := next(iter(self._nodes.values()))) == 1:
            (first, host), *_ = node
            pids = {
                clue.pid for clue in clues if clue.role == "exit" or clue.cause == "ended_by_launcher"
            } - {None}
            for rank in range(first, first + len(pids)):
                self._learn(rank, host, None)

    def _learn(self, rank: int | None, host: str | None, pid: int | None) -> None:
        if rank is not None and host:
            self._host_of.setdefault(rank, host)
        if rank is not None and pid:
            self._rank_of_pid[pid] = rank
