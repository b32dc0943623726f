"""The table of ranks, which several views show."""

from collections.abc import Sequence

from dmon.snapshot import RankView, Snapshot
from tui.draw.lines import Line
from tui.draw.table import Sort, table
from tui.text.styles import EVENT_SYMBOLS
from tui.text.tables import rank_columns


def fault_symbols(run: Snapshot) -> dict[int | None, tuple[str, str]]:
    """For each rank that an open alert or the diagnosis names."""
    symbols = {alert.rank: EVENT_SYMBOLS["alert"] for alert in run.open_alerts}
    return symbols | ({run.diagnosis.rank: EVENT_SYMBOLS["failure"]} if run.diagnosis else {})


def rank_table(
    run: Snapshot, rows: Sequence[RankView], width: int, sort: Sort[RankView] | None = None
) -> list[Line]:
    faults = fault_symbols(run)
    symbols = [faults.get(rank.rank, (" ", "")) for rank in rows]
    return table(rank_columns(run, rows), rows, symbols, width, sort)
