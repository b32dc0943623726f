"""The two figures for a GPU's memory, and their columns. Each column says whose figure it shows.

The driver counts all that is on the GPU: the CUDA context, NCCL's buffers and other processes too. A job's
log has only its own, which under the harness is what torch has reserved.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from dmon.snapshot import RankView, Snapshot
from tui.text import numbers
from tui.text.columns import Column


def log_source(run: Snapshot) -> str:
    """The name for the figure in the run's log."""
    return "torch" if run.format == "harness" else "log"


def _column(source: str, used: Callable[[RankView], float | None]) -> Column[RankView]:
    def share(rank: RankView) -> float | None:
        count, total = used(rank), rank.vram_total_bytes
        return count / total if count is not None and total and math.isfinite(count) else None

    def text(rank: RankView) -> str:
        return numbers.size_of(used(rank), rank.vram_total_bytes)

    return Column(f"VRAM ({source})", used, numbers.size, gauge=share, text=text)


BY_DRIVER = _column("driver", lambda rank: rank.gpu.used_bytes if rank.gpu else None)
_BY_LOG = {source: _column(source, lambda rank: rank.logged_vram_bytes) for source in ("torch", "log")}
# Beside the driver's, the log's needs no second bar. A narrow screen drops it, unless a row has no other.
_BESIDE = {
    (source, needed): replace(column, gauge=None, text=None, drop=0 if needed else 6)
    for source, column in _BY_LOG.items()
    for needed in (False, True)
}


def vram_columns(run: Snapshot, rows: Sequence[RankView]) -> list[Column[RankView]]:
    """The first has the GPU's size and a bar. It is the driver's, unless the rows have only the log's."""
    without = [row for row in rows if not row.gpu or row.gpu.used_bytes is None]
    only_logged = any(row.logged_vram_bytes is not None for row in without)
    if only_logged and len(without) == len(rows):
        return [_BY_LOG[log_source(run)]]
    return [BY_DRIVER, _BESIDE[log_source(run), only_logged]]
