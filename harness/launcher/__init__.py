"""The process that starts ranks, keeps their output and sees them end.

Every `python -m harness` is one. With `--nproc` it has a node's ranks. Under srun, mpirun or torchrun
with a task for each GPU it has one, and the launchers of a job work together as a team.
"""

import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from harness import options
from harness.errors import EXIT_REFUSED, Refusal, say
from harness.launcher import seat

FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)


def main() -> int:
    given = options.parse(sys.argv[1:])
    # Queued, never raised: an exception could come between starting a rank and remembering it.
    inbox: list[signal.Signals] = []
    for number in FORWARDED:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, lambda received, _: inbox.append(signal.Signals(received)))
    try:
        if find_spec("torch") is None:
            raise Refusal(f"{sys.executable} has no torch. Install it, or use the Python that has it.")
        with _torch_quiet():
            place = seat.find(given, os.environ)
            # Loads torch, which --help and a wrong flag need not wait for.
            from harness.launcher import agent

        return agent.launch(given, place, inbox)
    except Refusal as refusal:
        say(str(refusal))
        return EXIT_REFUSED


@contextmanager
def _torch_quiet() -> Iterator[None]:
    """The ranks show torch's warnings. Here they would only add C++ stacks to the launcher's sentences."""
    warnings.filterwarnings("ignore", module="torch")
    chosen = "TORCH_CPP_LOG_LEVEL" in os.environ
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Read once, when torch is imported.
    yield
    if not chosen:
        del os.environ["TORCH_CPP_LOG_LEVEL"]
