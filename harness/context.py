"""What parallel/ and checkpoint/ are given of the rank that they run in."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch.distributed as dist

from harness.observe.loop import TrainingLoop
from harness.observe.recorder import Recorder
from harness.rank_config import RankConfig
from harness.signals import StopSignals
from harness.store import server


@dataclass
class RankContext:
    """The observer of a rank that `python -m harness` started, and what its launcher provides."""

    config: RankConfig
    recorder: Recorder
    loop: TrainingLoop
    signals: StopSignals
    # What `harness.resume` saves for each rank, by key. Each has state_dict() and load_state_dict().
    resumable: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def store(self) -> "dist.Store":
        """Shared by all ranks, and empty at the start of each attempt. For the training thread."""
        address = self.config.store_address
        return dist.HashStore() if address is None else dist.TCPStore(*address, timeout=server.RANK_TIMEOUT)
