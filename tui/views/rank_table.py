"""The table of ranks, which several views show."""

from collections.abc import Sequence

from dmon.snapshot import RankView, Snapshot
from tui.draw.lines import Line, progress_bar
from tui.draw.table import Sort, table
from tui.text.columns import with_values
from tui.text.styles import EVENT_SYMBOLS
from tui.text.tables import RANK_COLUMNS

# The shares of a GPU's memory from which its gauge changes colour.
FULL, NEARLY_FULL = 0.95, 0.85


def fault_symbols(run: Snapshot) -> dict[int | None, tuple[str, str]]:
    """For each rank that an open alert or the diagnosis names."""
    symbols = {alert.rank: EVENT_SYMBOLS["alert"] for alert in run.open_alerts}
    return symbols | ({run.diagnosis.rank: EVENT_SYMBOLS["failure"]} if run.diagnosis else {})


def rank_table(
    run: Snapshot,
    rows: Sequence[RankView],
    width: int,
    highlighted: int | None = None,
    sort: Sort | None = None,
) -> list[Line]:
    symbols = fault_symbols(run)
    columns = with_values(RANK_COLUMNS, rows)
    if run.step_unit == "reading":
        columns = [column for column in columns if column.title != "step"]
    gauge = ("VRAM", _vram_gauge) if any(rank.vram_total_bytes for rank in rows) else None
    return table(
        columns, rows, width, lambda rank: symbols.get(rank.rank, (" ", "")), highlighted, sort, gauge
    )


def _vram_gauge(rank: RankView, width: int) -> Line:
    share = (rank.vram_bytes or -1) / (rank.vram_total_bytes or float("nan"))
    colour = "red" if share >= FULL else "yellow" if share >= NEARLY_FULL else "blue"
    return progress_bar(share, width, colour) if 0 <= share < 2 else []
