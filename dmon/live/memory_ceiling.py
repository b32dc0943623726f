"""The one memory ceiling of a screen, which all its open runs and their parts share."""

from dmon.model.memory_limit import MEMORY_CEILING_BYTES, keep_under
from dmon.snapshot.build import OpenRun

# The runs are measured again each time that they have read this share of the ceiling.
MEASURE_EVERY = 1 / 64


class MemoryCeiling:
    """Unlike a report, a screen also drops old steps, since it stays open and draws only their outline."""

    def __init__(self) -> None:
        self._measured_at = 0

    def apply(self, runs: list[OpenRun]) -> None:
        sources = [source for opened in runs for source in opened.run.sources]
        bytes_read = sum(source.indexed_bytes for source in sources)
        if abs(bytes_read - self._measured_at) < MEMORY_CEILING_BYTES * MEASURE_EVERY:
            return
        self._measured_at = bytes_read

        def judge_alerts() -> None:
            for opened in runs:
                opened.judge_alerts()

        source_of = {source.held: source for source in sources}
        for held in keep_under(MEMORY_CEILING_BYTES, list(source_of), judge_alerts):
            source_of[held].index_again()
