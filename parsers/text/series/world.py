"""Works out the world size from what a log says at start-up."""

import math
import re

from parsers.events import MAX_RANKS
from parsers.text.series.state import LearnedFormat, NeedsReparse

# A script that names up to this many GPUs may mean one node's, or those that a single process drives.
_MAX_GPUS_OF_A_NODE = 16


class WorldSize:
    """A stated size comes first, then a device mesh's, the nodes times their processes, and the GPUs."""

    def __init__(self, learned: LearnedFormat) -> None:
        self._learned = learned
        self.stated: int | None = None
        self._readings = 0
        self._factors: dict[str, int] = {}
        self._mesh = self._gpus = 0

    def note(self, said: dict[str, bytes], readings: int) -> None:
        """`readings` is the number of losses so far, which tells one launch from the next."""
        if 0 < (size := int(said.get("world", 0))) <= MAX_RANKS:
            # DeepSpeed and others also call the size of a parallel group `world_size`.
            is_a_group = self.stated and readings == self._readings and not self.stated % size
            if "rank" in said or not is_a_group:
                self.stated, self._readings = size, readings
        if "mesh" in said:
            self._mesh = max(self._mesh, math.prod(map(int, re.findall(rb"\d+", said["mesh"]))))
        if (gpus := int(said.get("gpus", 0))) > _MAX_GPUS_OF_A_NODE:
            self._gpus = gpus
        for name in () if self._learned.nodes_are_unclear else ("nodes", "per_node"):
            if (value := int(said.get(name, 0))) and self._factors.setdefault(name, value) != value:
                self._learned.nodes_are_unclear = True
                raise NeedsReparse

    @property
    def size(self) -> int | None:
        product = self._factors.get("nodes", 0) * self._factors.get("per_node", 0)
        return self.stated or min(self._mesh or product or self._gpus, MAX_RANKS) or None
