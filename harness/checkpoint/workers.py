"""Keeps a loader's workers alive through the signal after which their rank saves a checkpoint.

Slurm signals every process of a step, and a worker that died of it would take its rank down too early.
"""

import os
import signal
import sys
import threading


def protect_forked_children() -> None:
    rank = os.getpid()
    os.register_at_fork(after_in_child=lambda: _protect(rank) if os.getppid() == rank else None)


def _protect(parent: int) -> None:
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_die_of_parents_sigterm, args=[parent], daemon=True).start()


def _die_of_parents_sigterm(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.raise_signal(signal.SIGTERM)
