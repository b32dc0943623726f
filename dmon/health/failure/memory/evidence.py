"""Gathers what is known of an out-of-memory error, from its `memory` record or else from torch's message."""

import math
import re
from dataclasses import dataclass, field
from pathlib import PurePath

from dmon.health.failure.evidence import FailureEvidence
from dmon.health.failure.memory.growth import Growth, in_kept_memory, in_logged_memory
from dmon.health.results import Diagnosis
from dmon.model.reading.memory import MemorySplit, record_of_error, shared_in
from dmon.model.reading.rank_process import RankProcess
from dmon.model.run_at import RunAt
from parsers import names
from parsers.events import Memory, OutOfMemory
from parsers.failures.oom_message import OomMessage, read_oom_message

# A job that prints its environment. torch's own hint has these words too.
_EXPANDABLE = re.compile(rb"(?m)^(?!.*(?:out of memory|setting|avoid)).*expandable_segments: ?True")


@dataclass(frozen=True)
class MemoryEvidence:
    """One rank's error. The fields from `error` on are known only where the observer has logged it."""

    rank: int | None
    split: MemorySplit
    message: OomMessage
    traceback: str
    # Whether the log shows that the model, with its optimizer's state, has been through a step.
    has_trained: bool
    growth: Growth | None
    # The unused memory that expandable segments would set free.
    fragmented_bytes: int
    # The bytes of each other process on the GPU, and which of them are the job's own.
    others: dict[int, int]
    own_pids: set[int]
    # Whether the job has other ranks that the log cannot tell from strangers.
    may_be_ranks: bool
    error: OutOfMemory | None = None
    # The records of its steps, oldest first.
    earlier: list[Memory] = field(default_factory=list)

    @property
    def capacity(self) -> int:
        """What torch could have of this GPU if it had it alone."""
        split = self.split
        return min(split.total_bytes - (split.context_bytes or 0), split.allowed_bytes or split.total_bytes)

    @property
    def requested(self) -> int:
        return self.split.requested_bytes or 0

    def would_fit(self, freed_outside: int = 0, freed_inside: int = 0) -> bool:
        """Whether the request would have been met with so much less held outside torch, and by it."""
        split = self.split
        left = (split.allowed_bytes or math.inf) - split.allocated_bytes - split.unused_bytes
        return self.requested <= min(split.free_bytes + freed_outside, left) + freed_inside


def gather(found: Diagnosis, at: RunAt, failure: FailureEvidence) -> MemoryEvidence | None:
    """None for an error without figures, such as CUDA's or NCCL's own."""
    read = ((each, read_oom_message(each.text)) for each in found.evidence)
    source, message = next(((each, message) for each, message in read if message), (None, None))
    if source is None or message is None:
        return None
    stem = PurePath(source.file).with_suffix("")
    procs = (proc for proc in at.procs.values() if PurePath(proc.path).with_suffix("") == stem)
    proc = next(procs, None)
    if proc and (record := record_of_error(proc.memory, message)) and record.error:
        return _from_record(at, proc, record, record.error, message, source.text)
    rank = proc.rank if proc else found.rank
    shared, split = shared_in(message), MemorySplit.of_message(message, at.step)
    others = shared.others if shared else {}
    pids = _ranks_beside(at, proc, others) if proc else _printed_pids(at, failure)
    is_expandable = any(_EXPANDABLE.search(log.tail.head) for log in at.run.logs[:1])
    logged = at.attempt_curve(names.VRAM_BYTES)
    return MemoryEvidence(
        rank,
        split,
        message,
        source.text,
        has_trained=bool(len(steps := at.attempt_curve().step) and (len(steps) > 1 or steps[0] > 1)),
        growth=in_logged_memory(logged.step, logged.high),
        fragmented_bytes=0 if is_expandable else message.unused - message.in_graphs,
        others=others,
        own_pids=pids & others.keys(),
        may_be_ranks=(failure.rank_map.world_size or len(failure.rank_map.ranks)) > 1,
    )


def _from_record(
    at: RunAt, proc: RankProcess, record: Memory, error: OutOfMemory, message: OomMessage, traceback: str
) -> MemoryEvidence:
    earlier, others = [each for each in proc.memory if not each.error], dict(record.others)
    # Layers that thaw one after another, or a model that grows, are no leak.
    held = [each.weights_bytes + each.optimizer_bytes for each in (*earlier[:1], record)]
    gradients = record.gradients_bytes - earlier[0].gradients_bytes if earlier else 0
    explained = held[-1] - held[0] + max(gradients, (held[-1] - held[0]) // 2, 0)
    return MemoryEvidence(
        proc.rank,
        MemorySplit.of_record(record),
        message,
        traceback,
        has_trained=error.steps > 1,
        growth=in_kept_memory(error.kept, max(explained, 0)),
        fragmented_bytes=min(error.fragmented_bytes or 0, message.unused - message.in_graphs),
        others=others,
        own_pids=_ranks_beside(at, proc, others) & others.keys(),
        may_be_ranks=message.own is None and sum(each.host == proc.host for each in at.procs.values()) > 1,
        error=error,
        earlier=earlier,
    )


def _printed_pids(at: RunAt, failure: FailureEvidence) -> set[int]:
    """Those that a launcher reports as it ends its ranks, and that ranks print of themselves."""
    located = [place.pid for log in at.run.logs for place in log.tail.locations]
    return set(filter(None, [*located, *(each.pid for each in failure.findings)]))


def _ranks_beside(at: RunAt, proc: RankProcess, others: dict[int, int]) -> set[int]:
    """The pids of the host's other ranks. In a container, ranks on one GPU still show by its UUID."""
    peers = [each for each in at.procs.values() if each.host == proc.host and each is not proc]
    sharing = sum(each.info.gpu_uuid == proc.info.gpu_uuid for each in peers if each.info.gpu_uuid)
    return set(others) if sharing >= len(others) else {each.start.pid for each in peers}
