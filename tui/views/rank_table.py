"""The table of ranks, as the overview and the ranks view draw it."""

from collections.abc import Sequence

from dmon.snapshot import RankView, Snapshot
from tui import tables
from tui.draw.lines import STATE_STYLES, Line, progress_bar
from tui.draw.table import table
from tui.tables import Column

GAUGE_WIDTH = 21
# The shares of a GPU's memory from which its gauge changes colour.
FULL, NEARLY_FULL = 0.95, 0.85


def all_rows(run: Snapshot) -> list[RankView]:
    return [*run.ranks, *map(RankView.of_gpu, run.other_gpus)]


def blamed(run: Snapshot) -> dict[int | None, tuple[str, str]]:
    signs: dict[int | None, tuple[str, str]] = {alert.rank: ("▲", "bold yellow") for alert in run.open_alerts}
    if run.diagnosis:
        signs[run.diagnosis.rank] = ("✗", "bold red")
    return signs


def rank_table(
    run: Snapshot,
    rows: Sequence[RankView],
    width: int,
    cursor: int | None = None,
    sorted_by: tuple[str, bool] | None = None,
) -> list[Line]:
    signs = blamed(run)
    columns = tables.with_values(tables.RANK_COLUMNS, rows)
    if run.step_unit == "reading":
        columns = [column for column in columns if column.title != "step"]
    return table(
        columns,
        rows,
        width,
        sign=lambda rank: signs.get(rank.rank, (" ", "")),
        style=_style,
        after=("VRAM", GAUGE_WIDTH, _vram_gauge) if any(rank.vram_total_bytes for rank in rows) else None,
        cursor=cursor,
        sorted_by=sorted_by,
    )


def _style(column: Column[RankView], rank: RankView) -> str:
    if column.title == "state":
        return STATE_STYLES.get(rank.state, "")
    return "yellow" if column.title in ("throttle", "ECC") and column.value(rank) else ""


def _vram_gauge(rank: RankView, width: int) -> Line:
    share = (rank.vram_bytes or -1) / (rank.vram_total_bytes or float("nan"))
    if not 0 <= share < 2:
        return []
    return progress_bar(
        share, width, "red" if share >= FULL else "yellow" if share >= NEARLY_FULL else "blue"
    )
