"""Logs where a process stands while its command has not trained yet, in a file that it then removes."""

import atexit
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from harness import frames
from harness.follow import folders, node_log
from harness.follow_settings import Settings
from harness.rank_info import RankInfo

# A process that ends or becomes a rank sooner than this writes nothing.
FIRST_RECORD_S, RECORD_EVERY_S = 1.0, 3.0
# How long an exit waits for the file's removal.
STOP_TIMEOUT_S = 5.0


class StartupLog:
    """A launcher's file with `starting` records. Nothing tells yet whether the process will be a rank."""

    def __init__(self, settings: Settings, rank: RankInfo | None) -> None:
        self._settings, self._pid, self._began = settings, os.getpid(), time.time()
        # srun's and MPI's tasks may be launchers, whose numbers are not those of ranks.
        self._rank = rank.rank if rank and rank.launcher not in ("srun", "mpirun") else None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="harness-startup", daemon=True)
        self._thread.start()
        atexit.register(self.stop)

    def stop(self) -> None:
        if os.getpid() == self._pid:
            self._stopped.set()
            self._thread.join(STOP_TIMEOUT_S)

    def _run(self) -> None:
        with suppress(OSError):  # The ranks say so if the log cannot be written.
            if not self._is_over(FIRST_RECORD_S):
                folder = folders.expected(self._settings)
                folder.mkdir(parents=True, exist_ok=True)
                self._write(node_log.path_of(folder, f"pid{self._pid}"))

    def _write(self, path: Path) -> None:
        log = node_log.open_at(path, self._began)
        try:
            while True:
                log.write_now(
                    "starting", rank=self._rank, parent=os.getppid(), stack=frames.main_stack_text()
                )
                if self._is_over(RECORD_EVERY_S):
                    break
        finally:
            log.close()
            path.unlink(missing_ok=True)
        # The job's ranks may have met in another command's folder.
        if self._settings.marked_runs("started"):
            path.parent.rmdir()

    def _is_over(self, after_s: float) -> bool:
        return self._stopped.wait(after_s) or bool(self._settings.marked_runs("trained"))
