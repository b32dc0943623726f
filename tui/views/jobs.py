"""The list of jobs, which `dmon jobs` opens."""

from collections import Counter
from collections.abc import Sequence

from rich.cells import cell_len

from dmon import words
from dmon.jobs import ListUpdate
from tui.draw.cursor import Cursor
from tui.draw.lines import Line, block, fit, justify, key_hints, width_of, wrapped
from tui.text import job_table, jobs, numbers
from tui.text.escapes import plain
from tui.text.job_table import (
    AGE,
    CURVE,
    ETA,
    JOB,
    METRIC,
    NAME,
    RATE,
    SHORT_CURVE,
    STATE,
    STEP,
    VALUE,
    JobColumn,
)
from tui.text.jobs import TROUBLE, JobRow
from tui.text.styles import CURSOR, DIM, KEY, SEVERITY_SYMBOLS, STATE_STYLES

# With this much room after the columns, a verdict stands in its row. With less, trouble takes two lines.
VERDICT_WIDTH = 44
LONGEST = {JOB: 16, NAME: 32, METRIC: 16}
# As the screen narrows, each of these in turn is cut down to this width. A column of no width goes.
_CUTS = ((NAME, 18), (METRIC, 0), (NAME, 8), (job_table.SHORT_RATE, 0), (AGE, 0), (ETA, 0))
_SHORT_FORMS = {STEP: job_table.SHORT_STEP, CURVE: SHORT_CURVE, RATE: job_table.SHORT_RATE}
_OF_A_RUN = (METRIC, VALUE, *_SHORT_FORMS, *_SHORT_FORMS.values())
DETAIL_LINES, MARGIN, VERDICT_JOBS = 4, 3, 10


class JobsView:
    """A row for each job, and below them all that is known of the one under the cursor."""

    def __init__(self, unfolded: bool = False) -> None:
        """With `unfolded`, an array shows its tasks from the start."""
        self.update: ListUpdate[JobRow] = ListUpdate()
        self._cursor: Cursor[JobRow] = Cursor()
        self._unfolded, self._toggled = unfolded, set[str]()
        self._jobs: list[JobRow] = []
        self._folded: list[JobRow] = []
        self._task_keys: set[str] = set()
        # The widest cell of each column.
        self._cells: dict[JobColumn, int] = {}
        self._usual_metric: str | None = None
        # The cursor stays at the top, where trouble comes, until the user moves it. Then it stays on its job.
        self._has_moved = False
        self._is_waiting = False
        # For each line of the screen that shows a row, that row's index.
        self._row_at: dict[int, int] = {}

    def take(self, update: ListUpdate[JobRow]) -> JobRow | None:
        """Returns the run to open, if it is the first to appear in a folder that had none."""
        self.update = update
        self._jobs = jobs.in_order(filter(jobs.is_worth_listing, update.rows or ()))
        self._folded = jobs.with_arrays_folded(self._jobs)
        self._task_keys = {task.key for row in self._folded for task in row.tasks}
        self._list_rows()
        first = self._jobs[0] if self._is_waiting and len(self._jobs) == 1 else None
        self._is_waiting = not self._jobs and (self._is_waiting or not update.unread)
        return first if first and first.job is None else None

    def handle_key(self, key: str) -> JobRow | None:
        """Returns the job to open, if the key asks for one."""
        if not self._cursor.rows:
            return None
        self._has_moved, row = True, self._cursor.row
        array = next((each for each in self._folded if each is row or row.key in _keys(each.tasks)), row)
        if row.tasks and (key in ("enter", "space") or (key == "right" and not self._is_open(row))):
            self._toggled ^= {row.key}
        elif key in ("left", "escape") and array.tasks and self._is_open(array):
            self._toggled ^= {array.key}
            self._cursor.index = _keys(self._cursor.rows).index(array.key)
        elif key == "enter":
            return row
        else:
            self._cursor.handle_key(key)
            return None
        self._list_rows()
        return None

    def handle_click(self, y: int) -> JobRow | None:
        self._has_moved = True
        return self.handle_key("enter") if self._cursor.handle_click(self._row_at.get(y, -1)) else None

    def verdict(self) -> list[str]:
        """The counts, and a line for each of the first jobs that are in trouble."""
        trouble = [row for row in self._folded if row.severity in TROUBLE][:VERDICT_JOBS]
        lines = [f"{words.sentence(self.update.title)}: {jobs.state_counts(self._jobs)}."]
        lines += [f"{SEVERITY_SYMBOLS[row.severity][0]} {_label(row)}: {row.verdict}" for row in trouble]
        return list(map(plain, lines)) if self._jobs and not self.update.unread else []

    def render(self, width: int, height: int, notice: str | None = None) -> list[Line]:
        notices = " ".join(filter(None, (notice, *self.update.notices)))
        top = [self._title(width)]
        top += [[(" · ", "yellow"), *line] for line in wrapped(notices, width - 4, "yellow", 2)]
        detail = self._detail(width) if self._cursor.rows and height >= 16 else []
        room = max(height - len(top) - len(detail) - 1, 0)
        content = self._table(width, room, len(top)) if self._cursor.rows else self._why_empty()
        return [*top, *block(content, width, room), *detail, self._footer(width)]

    def _is_open(self, array: JobRow) -> bool:
        return (array.key in self._toggled) != self._unfolded

    def _list_rows(self) -> None:
        before = self._cursor.row.key if self._cursor.rows and self._has_moved else None
        rows = [each for row in self._folded for each in (row, *(row.tasks if self._is_open(row) else ()))]
        keys = _keys(rows)
        self._cursor.rows = rows
        self._cursor.index = keys.index(before) if before in keys else self._cursor.index * self._has_moved
        self._cursor.move(0)
        columns = (*job_table.COLUMNS, *_SHORT_FORMS.values())
        metrics = Counter(row.metric for row in rows if row.metric)
        self._usual_metric = max(metrics, key=metrics.__getitem__, default=None)
        self._cells = {each: max((cell_len(each.cell(row)) for row in rows), default=0) for each in columns}
        if len(metrics) > 1:
            self._cells[SHORT_CURVE] = jobs.CURVE_CELLS // 2

    def _why_empty(self) -> str:
        if self.update.rows is None:
            return "Asking Slurm ..."
        return "Reading ..." if self.update.unread else f"There are no {self.update.title}. Waiting for one."

    def _title(self, width: int) -> Line:
        trouble = sum(row.count for row in self._jobs if row.severity in TROUBLE)
        line: Line = [(f" {words.sentence(words.cut(self.update.title, width // 2))} ", "bold")]
        line += [(f" {trouble:,} in trouble ", f"bold red {CURSOR}")] if trouble else []
        reading: Line = [(f" reading {self.update.unread:,} more ", DIM)] if self.update.unread else []
        return justify([*line, (f" {jobs.state_counts(self._jobs)}", DIM)], reading, width)

    def _widths(self, width: int) -> tuple[dict[JobColumn, int], int]:
        """Of the columns that fit, and the gap between them."""

        def measured(columns: list[JobColumn]) -> dict[JobColumn, int]:
            shown = (each for each in columns if self._cells[each])
            return {c: max(min(self._cells[c], LONGEST.get(c, width)), len(c.title)) for c in shown}

        def excess(gap: int) -> int:
            return MARGIN + sum(widths.values()) + gap * (len(widths) - 1) - width

        widths = measured(list(job_table.COLUMNS))
        if excess(2) <= 0:
            return widths, 2
        widths = measured([_SHORT_FORMS.get(each, each) for each in job_table.COLUMNS])
        for column, least in _CUTS:
            if column in widths and excess(1) > 0:
                if least:
                    widths[column] = max(widths[column] - excess(1), min(widths[column], least))
                else:
                    del widths[column]
        return widths, 2 if excess(2) <= 0 else 1

    def _table(self, width: int, height: int, top: int) -> list[Line]:
        widths, gap = self._widths(width)
        head: Line = [(" " * MARGIN, "")]
        for column, size in widths.items():
            if column is VALUE and METRIC not in widths:
                # The usual metric is named here, and any other in its row, in place of its curve.
                size += widths[SHORT_CURVE] + gap if SHORT_CURVE in widths else 0
                head += [*fit([(self._usual_metric or "", DIM)], size), (" " * gap, "")]
            elif column is not SHORT_CURVE or METRIC in widths:
                head += [*_cell(column, column.title, size, DIM), (" " * gap, "")]
        is_wide = width - width_of(head) >= VERDICT_WIDTH
        cursor, lines = self._cursor, [[*head, ("verdict", DIM)] if is_wide else head[:-1]]

        def lines_of(index: int) -> list[Line]:
            drawn = self._row(cursor.rows[index], widths, gap, width, is_wide)
            return (
                [[(text, CURSOR) for text, _ in fit(drawn[0], width)], *drawn[1:]]
                if index == cursor.index
                else drawn
            )

        # Rows are one or two lines high, so the first on screen is found by counting back from the cursor.
        first, used = cursor.index, len(lines_of(cursor.index))
        while first > min(cursor.top, len(cursor.rows) - height // 2, cursor.index) and first > 0:
            if (used := used + len(lines_of(first - 1))) > height - 1:
                break
            first -= 1
        cursor.top, self._row_at = first, {}
        for index in range(first, len(cursor.rows)):
            if len(lines) >= height:
                break
            for line in lines_of(index):
                self._row_at[top + len(lines)] = index
                lines.append(line)
        cursor.page = max(len(set(self._row_at.values())) - 1, 1)
        return lines

    def _row(
        self, row: JobRow, widths: dict[JobColumn, int], gap: int, width: int, is_wide: bool
    ) -> list[Line]:
        symbol, style = SEVERITY_SYMBOLS[row.severity]
        is_task = row.key in self._task_keys
        fold = ("▾" if self._is_open(row) else "▸") if row.tasks else "┊" if is_task else " "
        line: Line = [(fold, KEY if row.tasks else DIM), (symbol, style), (" ", "")]
        is_trouble = row.severity in TROUBLE
        verdict = (row.verdict, style.removeprefix("bold ") if is_trouble else DIM)
        # A job without a run has its verdict where a run's readings would be.
        free = [] if row.step is not None or row.metric or is_wide else [c for c in widths if c in _OF_A_RUN]
        in_place = bool(free) and not is_trouble
        for column, size in widths.items():
            if in_place and column in free:
                room = sum(widths[each] + gap for each in free) - gap
                line += [*fit([verdict], room), (" " * gap, "")] if column is free[0] else []
                continue
            is_unnamed = METRIC not in widths and row.metric not in (None, self._usual_metric)
            shown = METRIC if column is SHORT_CURVE and is_unnamed else column
            line += [*_cell(column, shown.cell(row), size, _style(shown, row)), (" " * gap, "")]
        if is_wide or not (is_trouble or any(column in _OF_A_RUN for column in widths)):
            return [[*line, verdict]]
        second: Line = [("┊" if is_task else " ", DIM), (" " * (MARGIN + 1), ""), verdict]
        return [line[:-1], second] if is_trouble else [line[:-1]]

    def _detail(self, width: int) -> list[Line]:
        row = self._cursor.row
        job, place = row.job, f" {self._cursor.index + 1:,}/{len(self._cursor.rows):,} ─"
        title = fit([("─ ", DIM), (_label(row), "bold")], width)[:2]
        title = [*fit(title, min(width_of(title), width - len(place) - 1)), (" ", "")]
        rule = [*title, ("─" * (width - width_of(title) - len(place)) + place, DIM)]
        facts = []
        if job:
            times = (("submitted", job.submitted), ("started", job.started), ("ended", job.ended))
            facts = [job.state, job.nodes or ""]
            facts += [f"{what} {numbers.time_of_day(when)}" for what, when in times if when][-2:]
        room = max(width - 2 - sum(len(fact) + 2 for fact in facts if fact), 12)
        facts.append(words.cut(row.log or "", room))
        text = wrapped(f"{row.verdict} {row.advice}", width - 2, limit=DETAIL_LINES - 1)
        lines = [*text, [("  ".join(filter(None, facts)), DIM)]]
        return [rule, *block([[(" ", ""), *line] for line in lines], width, DETAIL_LINES)]

    def _footer(self, width: int) -> Line:
        row = self._cursor.row if self._cursor.rows else None
        action = "open" if not (row and row.tasks) else "hide tasks" if self._is_open(row) else "show tasks"
        keys = [("↑↓", "move"), ("enter", action), ("y", "copy")] if row else []
        ending: Line = [("q", KEY), (" quit ", "")]
        return justify(key_hints(keys, width - width_of(ending)), ending, width)


def _label(row: JobRow) -> str:
    return f"{row.job_id or ''} {row.name}".strip()


def _keys(rows: Sequence[JobRow]) -> list[str]:
    return [row.key for row in rows]


def _cell(column: JobColumn, text: str, width: int, style: str) -> Line:
    text = words.cut(text, width) if column in (NAME, JOB) else text
    return fit([(text.rjust(width) if column.numeric else text, style)], width)


def _style(column: JobColumn, row: JobRow) -> str:
    if column is STATE:
        return STATE_STYLES.get(row.state, "")
    if column is ETA and row.left_s is not None and (row.eta_s or 0) > row.left_s:
        return "bold yellow"
    return "cyan" if column in (CURVE, SHORT_CURVE) else DIM if column in (METRIC, AGE) else ""
