"""The rows and columns of the table of ranks."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from dmon.snapshot import RankView, Snapshot
from tui.text import numbers
from tui.text.columns import Column, with_values
from tui.text.escapes import plain
from tui.text.styles import STATE_STYLES
from tui.text.summary import short_name
from tui.text.vram import vram_columns


def _of_gpu(name: str) -> Callable[[RankView], Any]:
    return lambda rank: getattr(rank.gpu, name) if rank.gpu else None


def _throttle(rank: RankView) -> str | None:
    return ",".join(rank.gpu.throttle) if rank.gpu and rank.gpu.throttle else None


def _gpu_index(rank: RankView) -> str:
    return plain(f"{rank.gpu.index} {rank.gpu.partition or ''}".strip()) if rank.gpu else numbers.UNKNOWN


def _yellow_if_any(value: Any) -> str | None:
    return "yellow" if value else None


RANK: Column[RankView] = Column("rank", lambda rank: rank.rank if rank.rank >= 0 else None, str)
GPU = Column("gpu", _of_gpu("index"), str, drop=7, text=_gpu_index)
STEP: Column[RankView] = Column("step", lambda rank: rank.step, numbers.whole, drop=5)
UTIL = Column("util", _of_gpu("util_pct"), "{:.0f}%".format, drop=1)
_BEFORE_VRAM: tuple[Column[RankView], ...] = (
    RANK,
    Column("host", lambda rank: rank.host, plain, numeric=False, drop=2),
    GPU,
    Column("state", lambda rank: rank.state or None, str, numeric=False, style=STATE_STYLES.get),
    STEP,
    Column("loss", lambda rank: rank.loss, numbers.number),
    Column("tok/s", lambda rank: rank.tokens_per_s, numbers.short, drop=2),
    Column(
        "samples/s", lambda rank: None if rank.tokens_per_s else rank.samples_per_s, numbers.short, drop=2
    ),
)
_AFTER_VRAM: tuple[Column[RankView], ...] = (
    Column("RAM", lambda rank: rank.ram_bytes if rank.vram_bytes is None else None, numbers.size),
    Column("temp", _of_gpu("temp_c"), "{:.0f}°C".format, drop=6),
    Column("power", _of_gpu("power_w"), "{:.0f} W".format, drop=8),
    Column("ECC", _of_gpu("ecc_errors"), numbers.whole, drop=9, style=_yellow_if_any),
    Column("data", lambda rank: rank.data_share, numbers.percent, drop=4),
    Column("wait", lambda rank: rank.wait_share, numbers.percent, drop=4),
    Column("throttle", _throttle, plain, numeric=False, drop=7, style=_yellow_if_any),
)
# A partition of a GPU has no sensors of its own, so these columns then say whose readings they hold.
_FOR_PARTITIONS = tuple(
    replace(each, title=f"whole GPU's {each.title}") if each.title in ("temp", "power", "ECC") else each
    for each in _AFTER_VRAM
)


def uses_gpu(rank: RankView) -> bool:
    return rank.gpu is not None or rank.logged_vram_bytes is not None


def rank_columns(run: Snapshot, rows: Sequence[RankView]) -> list[Column[RankView]]:
    """Those with a value in any of the rows. A GPU's VRAM and utilisation show even if they are unknown."""
    vram, *second_vram = vram_columns(run, rows)
    before = [each for each in _BEFORE_VRAM if each is not STEP or run.step_unit != "reading"]
    if headline := run.own_headline:
        place = next(place for place, column in enumerate(before) if column.title == "loss")
        before.insert(
            place, Column(short_name(headline.name), lambda rank: rank.headline, numbers.number, drop=3)
        )
    always = [vram, UTIL] if any(map(uses_gpu, rows)) else []
    after = _FOR_PARTITIONS if any(row.gpu and row.gpu.partition for row in rows) else _AFTER_VRAM
    return [*with_values(before, rows), *always, *with_values([*second_vram, *after], rows)]


def gpu_rows(run: Snapshot) -> list[RankView]:
    """A row for each GPU that no rank is known to use."""
    return list(map(RankView.of_gpu, run.other_gpus))


def notable_rows(
    run: Snapshot, rows: Sequence[RankView], limit: int, extremes: Collection[RankView | None] = ()
) -> list[RankView]:
    """At most `limit`, in their order: those at fault, then `extremes`, then those in an unusual state."""
    at_fault = {alert.rank for alert in run.open_alerts} | {run.diagnosis.rank if run.diagnosis else None}
    usual = (run.state, "waiting", "stopped", "")
    wanted = [
        (place for place, row in enumerate(rows) if row.rank in at_fault),
        (rows.index(row) for row in extremes if row),
        (place for place, row in enumerate(rows) if row.state not in usual),
        range(len(rows)),
    ]
    places = dict.fromkeys(place for each in wanted for place in islice(each, limit))
    return [rows[place] for place in sorted(islice(places, limit))]
