"""What fills a GPU, from a `memory` record or from torch's out-of-memory message."""

import math
from dataclasses import dataclass

from dmon.probes import sharing
from parsers.events import Memory
from parsers.failures.oom_message import OomMessage

# torch prints two decimals of a size of at least 1.
PRINTED_ERROR = 0.006


@dataclass(frozen=True)
class MemorySplit:
    """Bytes. Those from `weights_bytes` to `free_bytes` add up to the total, and None is unknown."""

    # The steps done by then, and what torch was asked for if this is the moment of an error.
    step: int | None
    requested_bytes: int | None
    total_bytes: int
    weights_bytes: int | None
    gradients_bytes: int | None
    optimizer_bytes: int | None
    # Activations and all other tensors.
    rest_bytes: int | None
    # Reserved by torch, and in no tensor.
    unused_bytes: int
    # This process's, outside torch's allocator.
    context_bytes: int | None
    others_bytes: int | None
    free_bytes: int
    # The sums of the first four, and of the context and the others, known also where their parts are not.
    allocated_bytes: int
    outside_bytes: int
    # The limit that the script has set on torch, if any.
    allowed_bytes: int | None = None
    # What the first forward pass kept for its backward pass. Between steps, that memory is unused.
    activations_bytes: int | None = None

    @staticmethod
    def of_record(record: Memory) -> "MemorySplit":
        tensors = record.weights_bytes, record.gradients_bytes, record.optimizer_bytes, record.rest_bytes
        used, error = record.total_bytes - record.free_bytes, record.error
        return MemorySplit(
            record.step,
            error.requested_bytes if error else None,
            record.total_bytes,
            *tensors,
            unused_bytes=record.unused_bytes,
            context_bytes=record.context_bytes,
            others_bytes=record.others_bytes,
            free_bytes=record.free_bytes,
            allocated_bytes=sum(tensors),
            outside_bytes=max(used - sum(tensors) - record.unused_bytes, 0),
            allowed_bytes=error.allowed_bytes if error else None,
            activations_bytes=record.activations_bytes,
        )

    @staticmethod
    def of_message(message: OomMessage, step: int | None) -> "MemorySplit":
        shared = shared_in(message)
        return MemorySplit(
            step,
            message.requested,
            message.total,
            *(None, None, None, None),
            unused_bytes=message.unused,
            context_bytes=shared.context_bytes if shared else None,
            others_bytes=shared.others_bytes if shared else None,
            free_bytes=message.free,
            allocated_bytes=message.allocated,
            outside_bytes=max(message.total - message.free - message.allocated - message.unused, 0),
            allowed_bytes=message.allowed,
        )


def record_of_error(records: list[Memory], message: OomMessage) -> Memory | None:
    """A rank's last record, unless that is of another error, which the script or cuDNN has caught."""
    # An error's record does not wait for the GPU, so it may stand above that of the step before it.
    last = max(records, key=lambda each: (each.step, each.error is not None, each.line), default=None)
    asked = last.error.requested_bytes if last and last.error else 0
    return last if math.isclose(asked, message.requested, rel_tol=PRINTED_ERROR) else None


def shared_in(message: OomMessage) -> sharing.Sharing | None:
    reserved, own_pid = message.allocated + message.unused, 0
    processes = message.others | ({} if message.own is None else {own_pid: max(message.own, reserved)})
    return sharing.divide(message.total - message.free, reserved, processes, own_pid)
