"""Tells a job's ranks from its launchers and helpers, which inherit the same variables, and numbers them."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from dmon.stacks.processes import Process, ProcessTree
from dmon.stacks.py_spy import Dump
from dmon.stacks.rank_variables import RankVariables, read_rank

# The programs and modules that never train, as they stand first on a command line.
_NEVER_RANKS = re.compile(
    r"\S*python\S* (?:-[a-zA-Z] )*?(?:"
    r"\S*\b(?:torchrun|deepspeed|accelerate|composer|tensorboard|wandb|dmon)(?: |$)|"
    r"-m (?:torch\.distributed\.(?:run|launch)|deepspeed\.launcher|accelerate\.commands|wandb|tui|dmon)\b|"
    r"-c from multiprocessing\.(?:resource_tracker|forkserver) |\S*/_inductor/compile_worker/)"
)
_HELPER_FILES = ("torch/utils/data/_utils/worker.py", "torch/_inductor/compile_worker/")
_SPAWN = "torch/multiprocessing/spawn.py"
# A process that stands in one of these waits for the ranks that it has started.
_LAUNCHER_FILES = (_SPAWN, "torch/distributed/elastic/agent/", "harness/launch/")
_WAITS_FOR_CHILD = (
    "/subprocess.py",
    "/multiprocessing/popen_fork.py",
    "/multiprocessing/popen_forkserver.py",
)

Dumper: TypeAlias = Callable[[Process], Dump | None]


@dataclass(frozen=True)
class Rank:
    """A process that trains, or is about to."""

    process: Process
    variables: RankVariables


def find_ranks(processes: list[Process], dump: Dumper) -> list[Rank]:
    """`dump` is called only for the few processes whose stack decides what they are."""
    tree = ProcessTree(processes)
    candidates = [
        each
        for each in processes
        if each.has_group or (each.is_python and not _NEVER_RANKS.match(" ".join(each.command)))
    ]
    ranks = _Search(tree, candidates, dump).outermost_ranks()
    ranks = _without_inherited(tree, ranks)
    return _best(_numbered_by_script(_numbered_by_node(ranks), dump), dump)


class _Search:
    """Goes down the tree. A process is a helper of the rank above it, a launcher, or else a rank."""

    def __init__(self, tree: ProcessTree, candidates: list[Process], dump: Dumper) -> None:
        self._tree, self._dump = tree, dump
        self._variables = {each: read_rank(each.variables) for each in candidates}

    def outermost_ranks(self) -> list[Rank]:
        ranks: dict[Process, Rank] = {}
        for process in sorted(self._variables, key=lambda each: len(list(self._tree.ancestors(each)))):
            owner = next((each for each in self._tree.ancestors(process) if each in ranks), None)
            if not (owner and self._helps(process, owner)) and not self._launches(process):
                ranks[process] = Rank(process, self._variables[process])
        return list(ranks.values())

    def _helps(self, process: Process, owner: Process) -> bool:
        """Lightning's first rank starts the others, with variables of their own."""
        own = self._variables[process].identity
        if process.has_group and process.variables.get("LOCAL_RANK") != owner.variables.get("LOCAL_RANK"):
            return False
        return not process.has_group if own is None else own == self._variables[owner].identity

    def _launches(self, process: Process) -> bool:
        below = [each for each in self._tree.descendants(process.pid) if each in self._variables]
        if process.has_group or not below:
            return False
        own = self._variables[process]
        others = [self._variables[each] for each in below if self._variables[each].identity != own.identity]
        if any(each.node_and_local_rank for each in others):
            # Lightning runs the same script again.
            return not (own.node_and_local_rank or any(_runs_same_script(process, each) for each in below))
        if any(each.identity is not None for each in others):
            return True
        if any(_certainty(each) > _certainty(process) for each in below):
            return True
        files = [frame.file for frame in dump.stack] if (dump := self._dump(process)) else []
        # The frames outside `_bootstrap` are those of a forked process's parent.
        inner = next(
            (at for at, file in enumerate(files) if file.endswith("multiprocessing/process.py")), None
        )
        if any(name in file for file in files[:inner] for name in _LAUNCHER_FILES):
            return True
        waits = bool(files) and files[0].endswith(_WAITS_FOR_CHILD)
        return waits and own.identity is None and sum(map(self._may_train, below)) > 1

    def _may_train(self, process: Process) -> bool:
        frames = dump.stack if (dump := self._dump(process)) else ()
        return process.has_torch and not any(name in frame.file for frame in frames for name in _HELPER_FILES)


def _certainty(process: Process) -> int:
    """How sure it is that the process trains."""
    return 2 if process.has_group else int(process.has_torch)


def _runs_same_script(first: Process, second: Process) -> bool:
    scripts = [
        {word.rpartition("/")[2] for word in each.command if word.endswith(".py")} for each in (first, second)
    ]
    return bool(scripts[0] & scripts[1])


def _without_inherited(tree: ProcessTree, ranks: list[Rank]) -> list[Rank]:
    """Under `srun python train.py` with `mp.spawn`, the task's number is that of no rank."""
    keys = [(rank.process.parent, rank.variables.identity) for rank in ranks]
    counts = Counter(keys)

    def is_inherited(pid: int, identity: int | tuple[int, int] | None) -> bool:
        parent = tree.by_pid.get(pid)
        return (
            counts[pid, identity] > 1
            and parent is not None
            and read_rank(parent.variables).identity == identity
        )

    pairs = zip(ranks, keys, strict=True)
    return [
        replace(rank, variables=RankVariables()) if key[1] is not None and is_inherited(*key) else rank
        for rank, key in pairs
    ]


def _numbered_by_node(ranks: list[Rank]) -> list[Rank]:
    """Lightning's ranks. The process that started a node's others is its first."""
    started = {rank.process.parent: rank.variables for rank in ranks if rank.variables.node_and_local_rank}
    places = [rank.variables.node_and_local_rank for rank in ranks]
    per_node = max((place[1] for place in places if place), default=0) + 1
    numbered = []
    for rank, place in zip(ranks, places, strict=True):
        variables = rank.variables
        if not place and (child := started.get(rank.process.pid)) and child.node_and_local_rank:
            variables, place = child, (child.node_and_local_rank[0], 0)
        if place and variables.world_size:
            nodes, rest = divmod(variables.world_size, per_node)
            # If the node's last rank is gone, `per_node` is too small, which the first node does not mind.
            is_known = place[0] == 0 or (rest == 0 and place[0] < nodes and per_node > 1)
            variables = RankVariables(
                place[0] * per_node + place[1] if is_known else None, variables.world_size
            )
        numbered.append(Rank(rank.process, variables))
    return numbered


def _numbered_by_script(ranks: list[Rank], dump: Dumper) -> list[Rank]:
    """A script that uses `mp.spawn` may keep the rank in a variable of its own, and nowhere else."""
    numbered = []
    for rank in ranks:
        found = dump(rank.process) if rank.variables.rank is None and rank.process.has_torch else None
        if found and found.rank is not None:
            rank = Rank(
                rank.process, RankVariables(found.rank, found.world_size or rank.variables.world_size)
            )
        numbered.append(rank)
    return numbered


def _best(ranks: list[Rank], dump: Dumper) -> list[Rank]:
    """Leaves out the job's other programs, such as a monitor that srun has numbered too."""
    best: dict[int | None, int] = {}
    for rank in ranks:
        best[rank.variables.rank] = max(best.get(rank.variables.rank, 0), _certainty(rank.process))
    numbered = [rank for rank in ranks if rank.variables.rank is not None]
    kept = [rank for rank in numbered if _certainty(rank.process) == best[rank.variables.rank]]
    unnumbered = [rank for rank in ranks if rank.variables.rank is None]
    sure = [rank for rank in unnumbered if rank.process.has_group]
    if not (kept or sure):
        return [rank for rank in unnumbered if _certainty(rank.process) == best[None]]
    # A spawned rank that has not yet joined the others runs the same function as they do.
    late = [rank for rank in unnumbered if rank.process.has_torch and not rank.process.has_group]
    dumps = (dump(rank.process) for rank in (kept + sure)[:1] if late)
    entries = {each.entry for each in dumps if each and each.entry}
    return kept + sure + [rank for rank in late if (own := dump(rank.process)) and own.entry in entries]
