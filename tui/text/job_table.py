"""Lays the list of jobs out in columns, for the screen and for printing."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dmon.words import cut
from tui.text import jobs, numbers
from tui.text.escapes import plain
from tui.text.jobs import JobRow
from tui.text.styles import SEVERITY_SYMBOLS


@dataclass(frozen=True, eq=False)
class JobColumn:
    """A cell is empty where its value is unknown, and a column of empty cells is left out."""

    title: str
    cell: Callable[[JobRow], str]
    numeric: bool = False


def _job_id(row: JobRow) -> str:
    """A queued array's list of indices may be of any length."""
    if row.tasks or row.count > 1:
        return f"{(row.job_id or '').partition('_')[0]}×{row.count:,}"
    return (row.job_id or "").replace("[", "").partition("%")[0].rstrip("]")


def _value(row: JobRow) -> str:
    return "" if row.value is None else numbers.number(row.value)


def _half_curve(row: JobRow) -> str:
    """Every second cell, the last one included. A NaN stays in sight."""
    if len(row.curve) <= jobs.CURVE_CELLS // 2:
        return row.curve
    pairs = [row.curve[max(end - 2, 0) : end] for end in range(len(row.curve), 0, -2)]
    return "".join("×" if "×" in pair else pair[-1] for pair in reversed(pairs))


def _progress(row: JobRow, short: bool = False) -> str:
    if row.step is None:
        return ""
    count = numbers.short if short else numbers.whole
    unit = "" if row.step_unit == "step" else f"{row.step_unit[:2] if short else row.step_unit} "
    return unit + count(row.step) + (f"/{count(row.total_steps)}" if row.total_steps else "")


def _rate(row: JobRow, digits: int = 3) -> str:
    unit = row.rate_unit.replace("tokens", "tok").replace("samples", "smp").replace("steps", "it")
    return "" if row.rate is None else f"{numbers.short(row.rate, digits)} {unit}"


def _age(row: JobRow) -> str:
    return "" if row.active_at is None else _length(max(time.time() - row.active_at, 0))


def _eta(row: JobRow) -> str:
    """`2h>40m` where the ETA is past the time left, and `2h<5h` where it is not."""
    if row.left_s is None:
        return "" if row.eta_s is None else _length(row.eta_s)
    if row.eta_s is None:
        return f"{numbers.UNKNOWN}/{_length(row.left_s)}"
    return f"{_length(row.eta_s)}{'>' if row.eta_s > row.left_s else '<'}{_length(row.left_s)}"


def _length(seconds: float) -> str:
    """In three characters."""
    units = ((1, 100, "s"), (60, 100, "m"), (3600, 48, "h"), (86_400, 1000, "d"))
    fitting = (f"{seconds / size:.0f}{unit}" for size, limit, unit in units if seconds / size < limit - 0.5)
    return next(fitting, "long")


JOB = JobColumn("job", _job_id)
NAME = JobColumn("name", lambda row: plain(row.name))
STATE = JobColumn("state", lambda row: plain(row.state))
STEP = JobColumn("step", _progress, numeric=True)
SHORT_STEP = JobColumn("step", lambda row: _progress(row, short=True), numeric=True)
METRIC = JobColumn("metric", lambda row: plain(row.metric or ""))
VALUE = JobColumn("", _value, numeric=True)
CURVE = JobColumn("", lambda row: row.curve)
SHORT_CURVE = JobColumn("", _half_curve)
RATE = JobColumn("rate", _rate, numeric=True)
SHORT_RATE = JobColumn("rate", lambda row: _rate(row, 2), numeric=True)
AGE = JobColumn("age", _age, numeric=True)
ETA = JobColumn("ETA/left", _eta, numeric=True)
COLUMNS = (JOB, NAME, STATE, STEP, METRIC, VALUE, CURVE, RATE, AGE, ETA)
# A printed name is cut here, so that one long name does not push every verdict out of sight.
PRINTED_NAME = 40


def printed(folded: Sequence[JobRow], all_tasks: bool) -> list[str]:
    """A line for each row, with its verdict last. An array's tasks that are in trouble follow its row."""
    rows, cells = [], [["  "]]
    for row in folded:
        for each in (row, *(task for task in row.tasks if all_tasks or task.severity in jobs.TROUBLE)):
            rows.append(each)
            cells[0].append((" " if each is row else "┊") + SEVERITY_SYMBOLS[each.severity][0])
    for column in COLUMNS:
        texts = [cut(column.cell(row), PRINTED_NAME) for row in rows]
        if width := max(map(len, texts), default=0):
            width = max(width, len(column.title))
            cells.append(
                [t.rjust(width) if column.numeric else t.ljust(width) for t in [column.title, *texts]]
            )
    cells.append(["verdict", *(plain(row.verdict) for row in rows)])
    return ["  ".join(line).rstrip() for line in zip(*cells, strict=True)]
