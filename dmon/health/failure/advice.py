"""Chooses the next step for a root cause. Each piece of advice needs its own evidence."""
# ruff: noqa: E501

import re
import signal

from dmon.health.failure.causes import ADVICE
from dmon.health.failure.evidence import RootCause, signal_of

# For each cause, in order: what the error or its traceback must hold, and the advice that then follows.
_BY_TEXT = {
    "gpu_oom": [
        (r"more than 1EB", "One tensor has an impossible size: check the shapes at that line."),
        (
            r"\A(?!(?s:.*) in (?:forward|\w*backward|\w*step)\n)(?s:.*) in (?:_apply|from_pretrained|load)\n",
            "It ran out while loading weights: shard the model, or check what else uses that GPU.",
        ),
    ],
    "cuda_error": [
        (r"device-side assert", "Check labels and token ids against the model's sizes. CUDA_LAUNCH_BLOCKING=1 shows the line."),
        (r"invalid device ordinal", "Start no more ranks on a node than it has visible GPUs."),
        (r"no kernel image|driver version|unsupported PTX", "Use a build of that library that fits this GPU and its driver."),
        (r"busy or unavailable", "Check what else uses that GPU."),
    ],
    "dataloader": [
        (r"Bus error|bus error|shared memory|shm", "Give the job a larger /dev/shm, or use fewer loader workers."),
        (r"signal: Killed", "The worker got SIGKILL: look for the OOM killer in dmesg or sacct."),
        (r"ancdata|Too many open files", "Raise the limit on open files, or use fewer loader workers."),
    ],
    "disk_full": [
        (r"low on resource|ephemeral|EmptyDir", "Ask for more ephemeral storage, or write to a volume."),
        (r"(?i)save|checkpoint|ckpt|PytorchStreamWriter|serialization", "Free space or quota, and discard the partly written checkpoint."),
    ],
    "rendezvous": [
        (r"(?i)EADDRINUSE|already in use|failed to listen", "Choose another port, or end the process that holds it."),
    ],
    "segfault": [(r"most recent call first", "Check the native library that this code calls, and its version.")],
    "preempted": [(r"Evicted", "kubectl describe pod says why it was evicted.")],
    "interrupted": [
        (r"KeyboardInterrupt|Ctrl-C|forcing job", "Start it again if it should go on."),
        (r"CANCELLED AT", "sacct says who cancelled it."),
    ],
}  # fmt: skip
_BY_SIGNAL: dict[int | None, str] = {
    signal.SIGINT: "Start it again if it should go on.",
    signal.SIGHUP: "If a closed terminal stopped it, start it again under tmux or a scheduler.",
    **dict.fromkeys((signal.SIGUSR1, signal.SIGUSR2), "Handle that signal in the script, or do not send it."),
}


def advice_for(root: RootCause, host: str | None, began: bool) -> str:
    cause, first = root.cause, root.findings[0]
    if root.advice:
        return root.advice
    if "in_loader" in first.facts and cause == "dataloader":
        return ADVICE["exception"]
    for pattern, advice in _BY_TEXT.get(cause, ()):
        if re.search(pattern, first.text):
            return advice
    if cause == "interrupted":
        return _BY_SIGNAL.get(signal_of(first) or first.code, ADVICE[cause])
    if cause == "exception" and first.role == "exit":
        return (
            "Look in that rank's own output." if root.ranks else "Look in the output of the job's processes."
        )
    if cause == "exception" and not first.text.startswith(("Traceback", "ray::")):
        return "Fix that error."
    if cause in ("hardware", "node_failure") and host is None:
        return "Find the node in the scheduler's records or with dmesg, and submit the job again without it."
    if cause == "collective_timeout" and not root.ranks and not host:
        return "Read every rank's log, or run again with TORCH_NCCL_DESYNC_DEBUG=1, which names the missing rank."
    if cause == "nan_loss" and not began:
        return "Check the initial weights, the data and the precision."
    return ADVICE[cause]
