"""Lays the list of jobs out in columns, for the screen and for printing."""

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


JOB = JobColumn("job", _job_id)
NAME = JobColumn("name", lambda row: plain(row.name))
STATE = JobColumn("state", lambda row: plain(row.state))
STEP = JobColumn("step", jobs.progress, numeric=True)
SHORT_STEP = JobColumn("step", lambda row: jobs.progress(row, short=True), numeric=True)
METRIC = JobColumn("metric", lambda row: plain(row.metric or ""))
VALUE = JobColumn("", _value, numeric=True)
CURVE = JobColumn("", lambda row: row.curve)
SHORT_CURVE = JobColumn("", _half_curve)
RATE = JobColumn("rate", jobs.rate, numeric=True)
SHORT_RATE = JobColumn("rate", lambda row: jobs.rate(row, 2), numeric=True)
AGE = JobColumn("age", jobs.age, numeric=True)
ETA = JobColumn("ETA/left", jobs.eta, numeric=True)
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
