"""What the tables of ranks and of runs hold, for the screen and the reports alike."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from dmon.snapshot import RankView, Snapshot
from tui import figures
from tui.text import plain

Row = TypeVar("Row")


@dataclass(frozen=True)
class Column(Generic[Row]):
    title: str
    # What a row is sorted by. None is unknown, and a column that is unknown throughout is left out.
    value: Callable[[Row], Any]
    show: Callable[[Any], str]
    numeric: bool = True
    # Where room is short, the columns with the highest number go first.
    spare: int = 0

    def cell(self, row: Row) -> str:
        value = self.value(row)
        return figures.UNKNOWN if value is None else self.show(value)


def _of_gpu(name: str) -> Callable[[RankView], Any]:
    return lambda rank: getattr(rank.gpu, name) if rank.gpu else None


RANK_COLUMNS: tuple[Column[RankView], ...] = (
    Column("rank", lambda rank: rank.rank if rank.rank >= 0 else None, str),
    Column("host", lambda rank: rank.host, plain, numeric=False, spare=1),
    Column("gpu", _of_gpu("index"), str, spare=6),
    Column("state", lambda rank: rank.state or None, str, numeric=False),
    Column("step", lambda rank: rank.step, figures.whole, spare=2),
    Column("loss", lambda rank: rank.loss, figures.number),
    Column("tok/s", lambda rank: rank.tokens_per_s, figures.short, spare=1),
    Column(
        "samples/s", lambda rank: None if rank.tokens_per_s else rank.samples_per_s, figures.short, spare=1
    ),
    Column("VRAM", lambda rank: rank.vram_bytes, figures.size),
    Column("RAM", lambda rank: rank.ram_bytes if rank.vram_bytes is None else None, figures.size),
    Column("util", _of_gpu("util_pct"), lambda value: f"{value:.0f}%", spare=3),
    Column("temp", _of_gpu("temp_c"), lambda value: f"{value:.0f}°C", spare=5),
    Column("power", _of_gpu("power_w"), lambda value: f"{value:.0f} W", spare=7),
    Column("ECC", _of_gpu("ecc_errors"), figures.whole, spare=8),
    Column("data", lambda rank: rank.data_share, figures.percent, spare=4),
    Column("wait", lambda rank: rank.wait_share, figures.percent, spare=4),
    Column(
        "throttle",
        lambda rank: ",".join(rank.gpu.throttle or ()) or None if rank.gpu else None,
        plain,
        numeric=False,
        spare=6,
    ),
)


@dataclass(frozen=True)
class RunLine:
    """A run among others. It holds no curves, so a sweep of many costs little."""

    name: str
    path: Path
    state: str
    step: int | None
    loss: float | None
    best_eval: float | None
    tokens_per_s: float | None
    arguments: tuple[str, ...]
    cause: str | None

    @staticmethod
    def of(run: Snapshot) -> "RunLine":
        best = float(np.fmin.reduce(run.eval_loss.mean)) if len(run.eval_loss) else None
        found = run.diagnosis
        cause = (
            None if found is None else found.cause + ("" if found.rank is None else f" (rank {found.rank})")
        )
        step = None if run.step_unit == "reading" else run.step
        rate = run.tokens.job if run.tokens else None
        return RunLine(
            run.name, run.path, run.state, step, run.loss.last, best, rate, _arguments(run.argv or ()), cause
        )


def run_columns(lines: Sequence[RunLine]) -> tuple[Column[RunLine], ...]:
    known = [set(line.arguments) for line in lines if line.arguments]
    shared = set.intersection(*known) if known else set()

    def differing(line: RunLine) -> str | None:
        return " ".join(each for each in line.arguments if each not in shared) or None

    return (
        Column("run", lambda line: line.name, plain, numeric=False),
        Column("state", lambda line: line.state, str, numeric=False),
        Column("step", lambda line: line.step, figures.whole),
        Column("loss", lambda line: line.loss, figures.number),
        Column("best eval", lambda line: line.best_eval, figures.number),
        Column("tok/s", lambda line: line.tokens_per_s, figures.short, spare=1),
        Column("cause", lambda line: line.cause, plain, numeric=False),
        Column("arguments", differing, plain, numeric=False),
    )


def with_values(columns: Sequence[Column[Row]], rows: Sequence[Row]) -> list[Column[Row]]:
    return [column for column in columns if any(column.value(row) is not None for row in rows)]


def sorted_by(column: Column[Row], rows: Sequence[Row], falling: bool) -> list[Row]:
    """Unknown values and NaN come last, whichever the direction."""

    def is_known(row: Row) -> bool:
        value = column.value(row)
        return value is not None and not (isinstance(value, float) and math.isnan(value))

    known = sorted(filter(is_known, rows), key=column.value, reverse=falling)
    return known + [row for row in rows if not is_known(row)]


def as_lines(columns: Sequence[Column[Row]], rows: Sequence[Row]) -> list[str]:
    columns = with_values(columns, rows)
    cells = [
        [column.title for column in columns],
        *([column.cell(row) for column in columns] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if column.numeric else cell.ljust(width)
            for cell, width, column in zip(line, widths, columns, strict=True)
        ).rstrip()
        for line in cells
    ]


def _arguments(argv: Sequence[str]) -> tuple[str, ...]:
    """With each flag joined to its value, so that the two are compared as one."""
    joined: list[str] = []
    for word in argv:
        is_flag = word.startswith("-") and not word[1:2].isdigit()
        if joined and joined[-1].startswith("-") and "=" not in joined[-1] and not is_flag:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return tuple(joined)
