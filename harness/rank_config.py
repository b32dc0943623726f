"""What a launcher gives to a rank that it starts, and the messages and exit codes that come back."""

import json
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum

from harness.rank_info import RankInfo

EXIT_REFUSED, EXIT_NAN = 2, 3
# sysexits' "try again later": the job saved a checkpoint after a signal and can be requeued.
EXIT_REQUEUE = 75
CONFIG_VARIABLE = "DMON_HARNESS_RANK"
# Asks a rank for its stack. Schedulers and scripts have uses for all the named signals.
STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGURG)


class RankMessage(Enum):
    """A line from a rank to its launcher."""

    ALIVE = "alive"
    MADE_PROGRESS = "progress"
    HANDLES_SIGTERM = "handles"
    # `harness.resume` will checkpoint after a signal.
    SAVES_ON_SIGNAL = "saves"
    # A restart would only be refused again.
    REFUSED = "refused"
    # With a line for the job's console, which shows only rank 0's output.
    SAY = "say"
    STOPPED_ON_NAN = "nan"
    # With the exit code. The process itself may take a while yet to exit.
    ENDED = "ended"
    # With the reason why the log cannot be written.
    DISK_ERROR = "disk"


@dataclass(frozen=True)
class RankConfig:
    """Passed as JSON in CONFIG_VARIABLE. The script and its arguments are on the command line."""

    rank: RankInfo
    run_dir: str
    attempt: int = 0
    last_step: int = 0
    # The host and port of the first launcher's store. A one-rank job has none.
    store_address: tuple[str, int] | None = None
    is_module: bool = False
    observe: bool = False
    split_batch: bool = False
    # These four override the guesses of parallel/guesses.py. The lists hold `FILE:LINE`.
    script_kind: str | None = None
    shard: Sequence[str] = ()
    no_shard: Sequence[str] = ()
    allow_same_batches: bool = False
    ranks_per_batch: int | None = None
    seed: int | None = None
    total_steps: int | None = None
    log_every: int = 1
    stop_on_nan: bool = False
    launcher_pid: int = 0
    messages_fd: int = -1
    stack_fd: int = -1
    # A file that appears when ranks that the script has started take the run over.
    handover: str = ""

    def send(self, message: RankMessage, detail: object = "") -> None:
        with suppress(OSError):
            os.write(self.messages_fd, f"{json.dumps([message.value, detail])}\n".encode())
