"""Works out the world size from what a log says at start-up."""

from parsers.events import MAX_RANKS


class WorldSize:
    """A stated size comes first. Failing that, it is the nodes times the processes on each."""

    def __init__(self) -> None:
        self.stated: int | None = None
        self._readings = 0
        # Two values of each are enough to show that the log leaves it open.
        self._factors: dict[str, set[int]] = {"nodes": set(), "per_node": set()}

    def note(self, said: dict[str, bytes], readings: int) -> None:
        """`readings` is the number of losses so far, which tells one launch from the next."""
        if 0 < (size := int(said.get("world", 0))) <= MAX_RANKS:
            # DeepSpeed and others also call the size of a parallel group `world_size`.
            is_a_group = self.stated and readings == self._readings and not self.stated % size
            if "rank" in said or not is_a_group:
                self.stated, self._readings = size, readings
        for name, values in self._factors.items():
            if (value := int(said.get(name, 0))) and len(values) < 2:
                values.add(value)

    @property
    def size(self) -> int | None:
        nodes, per_node = self._factors.values()
        if self.stated or len(nodes) != 1 or len(per_node) != 1:
            return self.stated
        return min(max(nodes) * max(per_node), MAX_RANKS)
