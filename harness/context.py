"""What parallel/ and checkpoint/ are given of the rank that they run in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch.distributed as dist

from harness.errors import notify
from harness.observe.loop import TrainingLoop
from harness.observe.recorder import Recorder
from harness.rank_config import RankConfig
from harness.signals import StopSignals
from harness.store import server


@dataclass(eq=False)
class RankContext:
    """The observer of a rank that `python -m harness` started, and what its launcher provides."""

    config: RankConfig
    recorder: Recorder
    loop: TrainingLoop
    signals: StopSignals
    # What `harness.resume` saves for each rank, by key. Each has state_dict() and load_state_dict().
    resumable: dict[str, Any] = field(default_factory=dict)
    # Another rank's script has ended before rank 0's, which goes on as the only rank.
    is_alone: bool = False
    # Whether the harness gives the ranks their data and their seeds, as opposed to the script.
    is_parallel: Callable[[], bool] = lambda: False
    # The rounds in which `harness.resume` has waited for all ranks.
    votes_entered: int = 0
    _notes: set[str] = field(default_factory=set)

    def note(self, message: str) -> None:
        """Tell the user, once, how the job differs from one process: on the console and in the log."""
        if self.config.rank.rank == 0 and message not in self._notes:
            self._notes.add(message)
            notify(message)
            self.recorder.log.write("note", step=self.recorder.progress.step, message=message)

    @cached_property
    def store(self) -> "dist.Store":
        """Shared by all ranks, and empty at the start of each attempt. For the training thread."""
        return self.connect_to_store()

    def connect_to_store(self) -> "dist.Store":
        """A connection of its own. While a read waits for its key, no other thread can use one."""
        address = self.config.store_address
        return dist.HashStore() if address is None else dist.TCPStore(*address, timeout=server.RANK_TIMEOUT)
