"""Chooses the one remedy for an out-of-memory error. Each needs its own evidence, and the first one wins.

The advice shares three lines of a narrow screen with the diagnosis's message, so it is short.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from dmon.health.failure.evidence import FailureEvidence
from dmon.health.failure.memory.evidence import MemoryEvidence, gather
from dmon.health.results import Diagnosis, MemoryFinding, MemoryReason
from dmon.model.run_at import RunAt
from dmon.probes.sharing import MAX_CONTEXT_BYTES
from dmon.words import size

Remedy = tuple[MemoryReason, str]

# The request that fails is only the first of many that the step still needs. So it is not enough that
# something would make room for it: it must also take this share of the GPU.
LARGE_SHARE = 0.1
# This much is enough where the same work has fitted before, or where it has grown since.
SMALL_SHARE = 0.02
# A neighbour with this share matters more than the length of a batch.
DOMINANT_SHARE = 1 / 3
# A model's state of these shares leaves no room for any batch, and too little to blame the batch.
NO_ROOM_SHARE, LITTLE_ROOM_SHARE = 0.95, 0.8
# A batch is long at this multiple of the usual one. After a single step, little is known of what is usual.
LONG_FACTOR, FIRST_LONG_FACTOR = 1.25, 2.0
# A process with a context and no tensors holds less than this, and the ranks of one job nearly the same.
BARE_CONTEXT_BYTES, ALIKE_FACTOR = 1280 << 20, 1.1
# The driver refuses a request that would leave it less than some of this.
DRIVER_MARGIN_BYTES = 512 << 20

_IN_CHECKPOINT = re.compile(r"torch/serialization\.py\", line \d+, in _?load\n")
_IN_SET_UP = re.compile(r" in (?:_apply|from_pretrained|_ddp_init_helper|_configure_optimizer)\n")
_IN_FIRST_UPDATE = re.compile(r" in _init_group\n")
_IN_OPTIMIZER = re.compile(r"torch/optim/\w+\.py\", line \d+, in _(?:multi|single)_tensor")
_SHARD = "shard it over more GPUs (FSDP, ZeRO), or shrink it."
_SMALLER_BATCH = "use a smaller micro-batch, or activation checkpointing."


def with_memory_finding(found: Diagnosis, at: RunAt, failure: FailureEvidence) -> Diagnosis:
    """Leaves any other diagnosis as it is."""
    if found.cause != "gpu_oom" or (oom := gather(found, at, failure)) is None:
        return found
    reason, advice = next(filter(None, (rule(oom) for rule in _RULES)))
    return replace(found, advice=advice, memory=MemoryFinding(reason, oom.rank, oom.split))


def _state_bytes(oom: MemoryEvidence) -> int:
    """Weights, gradients and optimizer state, as they are when a step ends."""
    split, error = oom.split, oom.error
    gradients = max([split.gradients_bytes or 0, *(each.gradients_bytes for each in oom.earlier)])
    held = (split.weights_bytes or 0) + gradients + (split.optimizer_bytes or 0)
    return max(held, (error and error.full_state_bytes) or 0)


def _room(oom: MemoryEvidence) -> str:
    return f"{size(oom.capacity)}{'' if oom.split.allowed_bytes is None else ' allowed'}"


def _model(share: float, oom: MemoryEvidence) -> Remedy | None:
    if oom.has_trained or (state := _state_bytes(oom)) < share * oom.capacity:
        return None
    return (
        "model",
        f"The model is too large, at {size(state)} or more of {_room(oom)} before any batch: {_SHARD}",
    )


def _checkpoint(oom: MemoryEvidence) -> Remedy | None:
    if not _IN_CHECKPOINT.search(oom.traceback):
        return None
    return "loading", 'torch.load was putting a whole file on the GPU: pass map_location="cpu".'


def _leak(share: float, oom: MemoryEvidence) -> Remedy | None:
    if not (growth := oom.growth) or growth.steady_bytes < share * oom.capacity:
        return None
    if _long_batch(LONG_FACTOR, oom) and _long_batch_bytes(oom) > growth.steady_bytes:
        return None
    mib = growth.bytes_per_step / 2**20
    rate = f"{mib:.2g} MiB" if mib < 10 else size(growth.bytes_per_step)
    how = "find the tensors that the script keeps, such as a loss without .item()."
    return "leak", f"Memory leaks, by {rate} a step since about step {growth.since_step:,}: {how}"


def _kept_graphs(oom: MemoryEvidence) -> Remedy | None:
    if not (error := oom.error) or error.passes <= 2 * max(error.most_passes, 1):
        return None
    if (oom.split.rest_bytes or 0) < LARGE_SHARE * oom.capacity:
        return None
    how = "if this is an evaluation, run it under torch.no_grad()."
    return (
        "leak",
        f"{error.passes:,} forward passes have had no backward pass, and may keep their graphs: {how}",
    )


def _long_batch(beyond_largest: float, oom: MemoryEvidence) -> Remedy | None:
    if not ((error := oom.error) and error.batch and error.usual_batch and error.largest_batch):
        return None
    factor = error.batch / error.usual_batch
    if error.batch <= beyond_largest * error.largest_batch:
        return None
    if factor < (LONG_FACTOR if oom.has_trained else FIRST_LONG_FACTOR):
        return None
    what = (
        f"This batch was {factor:,.1f} times the usual size ({error.batch:,} against {error.usual_batch:,})"
    )
    return "long_batch", f"{what}: cap the samples' length, or batch by tokens."


def _long_batch_bytes(oom: MemoryEvidence) -> float:
    """What this batch needs beyond the largest before it, if activations grow only in proportion."""
    if not ((error := oom.error) and error.batch and error.usual_batch and oom.earlier):
        return 0.0
    return (
        (oom.earlier[0].activations_bytes or 0)
        * (error.batch - (error.largest_batch or 0))
        / error.usual_batch
    )


def _held_by_ranks(oom: MemoryEvidence) -> list[int]:
    """Where pids tell nothing, several bare contexts of one size are the job's."""
    if oom.own_pids:
        return [oom.others[pid] for pid in oom.own_pids]
    bare = [held for held in oom.others.values() if held < BARE_CONTEXT_BYTES]
    is_known_alone = oom.error is not None and not oom.may_be_ranks
    return bare if len(bare) > 1 and max(bare) < ALIKE_FACTOR * min(bare) and not is_known_alone else []


def _own_ranks(share: float, oom: MemoryEvidence) -> Remedy | None:
    held = _held_by_ranks(oom)
    if sum(held) < share * oom.split.total_bytes or not oom.would_fit(freed_outside=sum(held)):
        return None
    who = "The job's other ranks" if oom.own_pids else f"{len(held)} processes, likely the job's other ranks,"
    return (
        "shared_gpu",
        f"{who} hold {size(sum(held))} of this GPU: call torch.cuda.set_device(local_rank) first.",
    )


def _neighbour(share: float, oom: MemoryEvidence) -> Remedy | None:
    split = oom.split
    if split.others_bytes is None or not oom.would_fit(freed_outside=split.others_bytes):
        return None
    held = split.others_bytes - sum(_held_by_ranks(oom))
    before = [each.others_bytes for each in oom.earlier[:1] if each.others_bytes is not None]
    has_come = before and min(held, split.others_bytes - before[0]) >= SMALL_SHARE * split.total_bytes
    if held < share * split.total_bytes and not (has_come and share == LARGE_SHARE):
        return None
    pids = [pid for pid, its in oom.others.items() if pid not in oom.own_pids and its > 0.8 * held]
    who = f"Another process (pid {pids[0]}) holds" if pids else "Other processes hold"
    them = "it" if pids else "them"
    how = (
        f"end {them}, or give each rank a GPU of its own"
        if oom.may_be_ranks
        else f"end {them}, or use another GPU"
    )
    return "neighbour", f"{who} {size(held)} of this GPU: {how}."


def _outside(oom: MemoryEvidence) -> Remedy | None:
    split = oom.split
    held = split.outside_bytes if split.context_bytes is None else split.context_bytes
    # On a small GPU, no context comes near its limit.
    usual = min(MAX_CONTEXT_BYTES + LARGE_SHARE / 2 * split.total_bytes, 0.4 * split.total_bytes)
    if held <= usual or not oom.would_fit(freed_outside=held):
        return None
    if split.context_bytes is None:
        how = "see what else uses this GPU."
        return "neighbour", f"{size(held)} is held outside torch, most likely by another process: {how}"
    how = "look for another library on the GPU, or many NCCL groups."
    return "outside_torch", f"This process holds {size(held)} outside torch's allocator: {how}"


def _one_tensor(oom: MemoryEvidence) -> Remedy | None:
    if oom.requested <= oom.capacity:
        return None
    how = "check the shapes at that line, or compute it in chunks."
    return "one_tensor", f"One tensor of {size(oom.requested)} can never fit in {_room(oom)}: {how}"


def _had_room(oom: MemoryEvidence) -> Remedy | None:
    if not oom.would_fit(freed_outside=-DRIVER_MARGIN_BYTES) or oom.split.allowed_bytes:
        return None
    how = "look for a process that came and went, or a fault of the driver's."
    return "unknown", f"The figures do not say why, since {size(oom.split.free_bytes)} was free: {how}"


def _fragmentation(oom: MemoryEvidence) -> Remedy | None:
    lost, error, message = oom.fragmented_bytes, oom.error, oom.message
    if oom.has_trained and error and error.batch and error.batch <= (error.largest_batch or 0):
        share = SMALL_SHARE
    else:
        share = LARGE_SHARE / 2 if lost >= oom.requested and oom.has_trained else LARGE_SHARE
    if lost < share * oom.capacity or not oom.would_fit(freed_inside=lost):
        return None
    if message.can_expand:
        how = f"set {message.variable or 'PYTORCH_CUDA_ALLOC_CONF'}=expandable_segments:True"
    elif message.variable:
        how = f"set {message.variable}=max_split_size_mb:128"
    else:
        how = "upgrade torch, and turn on expandable_segments"
    # torch's message alone does not rule out a leak or a long batch.
    verb = "is" if error or lost >= LARGE_SHARE * oom.capacity else "may be"
    return "fragmentation", f"Memory {verb} fragmented, with {size(lost)} reserved but unused: {how}."


def _by_the_split(oom: MemoryEvidence) -> Remedy | None:
    """Nothing has gone wrong but that the work is too large."""
    if not (error := oom.error):
        return None
    rest, state = (oom.split.rest_bytes or 0) + oom.requested, _state_bytes(oom)
    need = f"at least {size(rest)} beside the model's {size(state)}"
    need += f", of {_room(oom)}" if oom.split.allowed_bytes else ""
    if error.phase == "eval":
        how = "use a smaller batch for it, and keep its outputs on the CPU."
        return "activations", f"The evaluation needs {need}: {how}"
    if oom.has_trained and not (error.batch and error.batch > (error.largest_batch or 0)):
        what = "Earlier steps fitted, and the log shows no leak, long batch or neighbour"
        return "unknown", f"{what}: see what that line allocates."
    if _IN_OPTIMIZER.search(oom.traceback) and state > rest:
        how = "pass fused=True, or shard it with FSDP or ZeRO."
        return "model", f"The model's {size(state)} leaves the optimizer's update too little room: {how}"
    if error.phase in ("forward", "backward", "sync") or error.steps:
        return "activations", f"The activations need {need}: {_SMALLER_BATCH}"
    return None


def _by_the_traceback(oom: MemoryEvidence) -> Remedy | None:
    """Before the first step, these places hold no activations."""
    # A log may count micro-batches as steps, but an optimizer makes its state only once.
    places = [_IN_FIRST_UPDATE] if oom.has_trained else [_IN_FIRST_UPDATE, _IN_SET_UP, _IN_OPTIMIZER]
    if not any(place.search(oom.traceback) for place in places):
        return None
    if oom.error and _state_bytes(oom) < (oom.split.rest_bytes or 0):
        return None
    return "model", f"The model is too large for {_room(oom)}, whatever the batch: {_SHARD}"


def _limit(oom: MemoryEvidence) -> Remedy | None:
    if (allowed := oom.split.allowed_bytes) is None or oom.requested > oom.split.free_bytes:
        return None
    return "limit", f"torch may use only {size(allowed)} of this GPU: raise its per-process memory fraction."


def _undecided(oom: MemoryEvidence) -> Remedy:
    if oom.error:
        what = f"Tensors other than the model's need {size((oom.split.rest_bytes or 0) + oom.requested)}"
        return "unknown", f"{what}, and the log does not show which: keep less data on the GPU."
    what = f"Tensors hold {size(oom.split.allocated_bytes)}, and this log cannot tell"
    if oom.has_trained:
        return "unknown", f"{what} a leak from a long batch: start the job with dmon run, which can."
    return "unknown", f"{what} a large model from a large batch: try a micro-batch of 1, or dmon run."


_RULES: tuple[Callable[[MemoryEvidence], Remedy | None], ...] = (
    partial(_model, NO_ROOM_SHARE),
    partial(_leak, LARGE_SHARE),
    _kept_graphs,
    partial(_neighbour, DOMINANT_SHARE),
    partial(_long_batch, LONG_FACTOR),
    _checkpoint,
    partial(_own_ranks, LARGE_SHARE),
    partial(_neighbour, LARGE_SHARE),
    _outside,
    _one_tensor,
    _had_room,
    partial(_leak, SMALL_SHARE),
    _fragmentation,
    partial(_long_batch, 1.0),
    partial(_model, LITTLE_ROOM_SHARE),
    _by_the_split,
    _by_the_traceback,
    _limit,
    partial(_own_ranks, SMALL_SHARE),
    _undecided,
)
