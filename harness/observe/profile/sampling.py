"""Looks at another thread's stack at moments that do not depend on what that thread does.

A thread that wakes gets the GIL when the other one gives it up, or after Python's switch interval of 5 ms,
and so would charge nearly all Python code to the next torch call. The sampler therefore lowers that interval.
That slows threads which compete for the GIL, so where it sees any, it samples only now and then.
"""

import ctypes
import os
import random
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from time import clock_gettime, perf_counter, sleep, thread_time

from harness import frames
from harness.observe.profile.lines import Place, Source, place_of
from harness.patching import around, probe

OFF_VARIABLE = "DMON_NO_SAMPLING"
PERIOD_S, BURST_S = 0.03, 0.5
# The sampler pauses after a burst, to keep within this share of a core. It may save up the second number.
MAX_CPU_SHARE, MAX_CREDIT_S = 0.008, 0.2
# Waiting for the GIL uses the core too, but one long garbage collection must not stop the sampling for long.
MAX_CHARGE_S = 0.05
# It also pauses for each other thread that computes. One that only hands on batches uses under this share.
FREE_SHARE, PAUSE_PER_THREAD_S, MAX_PAUSE_S = 0.2, 10.0, 30.0
LOW_INTERVAL_S, LATE_S = 1e-5, 1e-3
PR_SET_TIMERSLACK = 29

_get_interval, _set_interval = sys.getswitchinterval, sys.setswitchinterval
_usual_interval = _get_interval()


class Sampler:
    """A thread that calls `keep` with where the watched thread is, the seconds, and if the GPU is busy."""

    def __init__(
        self,
        thread: Callable[[], int],
        keep: Callable[[Place, float, bool | None], object],
        top: str = "",
        gpu_is_busy: Callable[[], bool | None] = lambda: None,
    ) -> None:
        self._gpu_is_busy, self._was_busy_at = gpu_is_busy, dict[Source | None, bool | None]()
        self._watched, self._keep, self._top, self._stopped = thread, keep, top, threading.Event()
        self._thread = threading.Thread(target=self._run, name="harness-sampler", daemon=True)
        if not os.environ.get(OFF_VARIABLE):
            # The thread inherits the mask. It must not get a signal that the process's own threads block.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            try:
                self._thread.start()
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(BURST_S)

    @probe("profile")
    def _run(self) -> None:
        if sys.platform == "linux":  # By default, each of this thread's waits would last 50 µs longer.
            ctypes.CDLL(None).prctl(PR_SET_TIMERSLACK, ctypes.c_ulong(1), 0, 0, 0)
        jitter, pause_s, credit_s = random.Random(), 0.0, MAX_CREDIT_S
        try:
            while not self._stopped.wait(pause_s):
                used, others_used = thread_time(), self._others_cpu_s()
                _lower_interval()
                self._burst(jitter)
                threads = _competition(others_used, self._others_cpu_s())
                credit_s = min(credit_s + MAX_CPU_SHARE * (pause_s + BURST_S), MAX_CREDIT_S)
                credit_s -= min(thread_time() - used, MAX_CHARGE_S)
                pause_s = min(max(-credit_s / MAX_CPU_SHARE, threads * PAUSE_PER_THREAD_S, 0), MAX_PAUSE_S)
                if pause_s:
                    _restore_interval()
        finally:
            _restore_interval()

    def _burst(self, jitter: random.Random) -> None:
        began = start = perf_counter()
        while start < began + BURST_S and not self._stopped.is_set():
            # At a fixed period, a step of just that length would always be seen at the same line.
            due = max(start + jitter.random() * PERIOD_S, perf_counter())
            # Prepared before the sleep, since code that ran after it could lose the GIL again.
            stack = frames.stack_of(self._watched())
            sleep(max(due - perf_counter(), 0))
            late_s = perf_counter() - due
            calls, is_busy, answered = list(stack), self._gpu_is_busy(), perf_counter()
            place = place_of(calls, self._top, late_s > LATE_S)
            # Asking gives up the GIL. A late answer is of later code, so this line's last prompt one counts.
            if answered - due - late_s < LATE_S:
                self._was_busy_at[place.source] = is_busy
            # Native code that keeps the GIL delays the sample, and has then had all the time since.
            seconds = PERIOD_S * (1 + late_s // PERIOD_S)
            self._keep(place, seconds, self._was_busy_at.get(place.source, is_busy))
            start += seconds

    def _others_cpu_s(self) -> dict[int, float]:
        """The CPU time of the script's other threads. Autograd's are dummies, and run while it waits."""
        times = {}
        for thread in threading.enumerate():
            is_others = thread.ident != self._watched() and not thread.name.startswith(("harness-", "Dummy-"))
            if is_others and thread.native_id and sys.platform == "linux":
                # As pthread_getcpuclockid, which can crash on a thread that has just ended.
                with suppress(OSError):
                    times[thread.native_id] = clock_gettime(~thread.native_id << 3 | 6)
        return times


def _competition(before: dict[int, float], after: dict[int, float]) -> float:
    """The share of a burst that other threads have used, times their number."""
    shares = [(seconds - before.get(thread, 0.0)) / BURST_S for thread, seconds in after.items()]
    return max(sum(shares) - FREE_SHARE, 0) * sum(share > 0.01 for share in shares)


def hide_low_interval() -> None:
    """A script that saves the interval to restore it later must get its own."""
    around(sys, "getswitchinterval")(lambda _: _scripts_interval())


def _lower_interval() -> None:
    global _usual_interval
    _usual_interval = _scripts_interval()
    _set_interval(LOW_INTERVAL_S)


def _scripts_interval() -> float:
    interval = _get_interval()
    return _usual_interval if abs(interval - LOW_INTERVAL_S) < 1.5e-6 else interval


def _restore_interval() -> None:
    _set_interval(_scripts_interval() + 5e-7)  # Python cuts it to whole microseconds.


os.register_at_fork(after_in_child=_restore_interval)
