"""For each cause: what happened, and what to do next where nothing more is known."""

import signal

# What a rank did, as the rest of a sentence that begins with it. Where the order of errors cannot decide
# between two causes, the one that explains more wins, and that is the earlier one here.
HAPPENED = {
    "hardware": "hit a hardware fault",
    "host_oom": "ran out of host memory",
    "gpu_oom": "ran out of GPU memory",
    "disk_full": "could not write to a full disk",
    "loss_scale_collapse": "overflowed even at the smallest loss scale",
    "nan_loss": "found a value that is not finite",
    "cuda_error": "hit a GPU error",
    "dataloader": "lost its data loader",
    "segfault": "crashed in native code",
    "exception": "raised",
    "collective_mismatch": "found that the ranks' collectives do not match",
    "rendezvous": "failed at the rendezvous with the other ranks",
    "killed": "got SIGKILL, and the log does not show who sent it",
}

CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
FROM_OUTSIDE = {
    "time_limit": "the job reached its time limit",
    "preempted": "the job was preempted or requeued",
    "interrupted": "the job was stopped",
    "node_failure": "a node failed",
}

ADVICE = {
    "gpu_oom": "The error does not say why: see what else uses that GPU, or try a smaller micro-batch.",
    "host_oom": "Ask for more RAM, or have the job hold less in host memory.",
    "exception": "Fix the error in that traceback.",
    "collective_timeout": "Find what the missing rank was doing; raise the timeout only for slow work.",
    "collective_mismatch": "Have all ranks call the same collectives, in one order and with the same shapes.",
    "cuda_error": "Run again with CUDA_LAUNCH_BLOCKING=1, which shows the line at fault.",
    "hardware": "Report that host, and start the job again without it.",
    "segfault": "Run again with PYTHONFAULTHANDLER=1, and check the native libraries.",
    "killed": "Look for the OOM killer in dmesg or sacct.",
    "interrupted": "Find out who stopped it, and start it again if it should go on.",
    "time_limit": "Resume it, with more time or with a checkpoint before the limit.",
    "preempted": "Start it again, unless the scheduler has requeued it.",
    "node_failure": "Submit it again without that node.",
    "rendezvous": "Check the address and the port, and that every process starts.",
    "dataloader": "Run again with num_workers=0, which shows the worker's own error.",
    "disk_full": "Free space or quota.",
    "nan_loss": "Go back to an earlier checkpoint; check the learning rate, the data and the precision.",
    "loss_scale_collapse": "Use bf16, or a lower learning rate.",
    "peer_lost": "Get the log of the peer whose connection was lost.",
}
