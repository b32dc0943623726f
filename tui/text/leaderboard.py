"""The columns of a table of runs, for the screen, `dmon compare` and `dmon status`."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from dmon.leaderboard import SHORT_CHARS, Leaderboard, Score, Standing
from dmon.snapshot import names
from tui.text import numbers
from tui.text.columns import Column, with_values
from tui.text.escapes import plain
from tui.text.styles import STATE_STYLES
from tui.text.summary import logged_step, short_name

RunColumn: TypeAlias = Column[Standing]

# Random search over more settings than this is rare, and Trainers of two versions differ in dozens.
MAX_SETTINGS = 12


def _figure(title: str, score_of: Callable[[Standing], Score | None], field: str, drop: int) -> RunColumn:
    write = numbers.whole if field == "best_step" else numbers.number
    return Column(plain(title), lambda row: getattr(score_of(row), field, None), write, drop=drop)


def _state(row: Standing) -> str:
    """A run that has finished is told by what is wrong with it."""
    if row.remark and row.run.state in ("finished", "failed"):
        return row.remark
    return ", ".join(filter(None, (row.run.state, row.remark)))


def state_style(state: str) -> str | None:
    is_fault = state.endswith(("diverged", "NaN"))
    return STATE_STYLES["failed"] if is_fault else STATE_STYLES.get(state, "yellow")


def _cause(row: Standing) -> str | None:
    if not (diagnosis := row.run.diagnosis):
        return None
    rank = "" if diagnosis.rank is None else f" (rank {diagnosis.rank})"
    return ("planned" if diagnosis.planned else diagnosis.cause) + rank


PLACE: RunColumn = Column("#", lambda row: row.place, str)
LABEL: RunColumn = Column("run", lambda row: row.label, plain, numeric=False, may_crop=False)
STATE: RunColumn = Column("state", _state, plain, numeric=False, style=state_style)
STEP: RunColumn = Column(
    "step",
    lambda row: logged_step(row.run),
    numbers.whole,
    text=lambda row: "*" * row.is_shorter + numbers.whole(logged_step(row.run)),
)
LOSS = _figure("loss", lambda row: row.result.loss, "last", drop=3)
RATE: RunColumn = Column("tok/s", lambda row: row.run.tokens and row.run.tokens.job, numbers.short, drop=6)
CAUSE: RunColumn = Column("cause", _cause, plain, numeric=False, drop=5)


def score_columns(board: Leaderboard) -> list[RunColumn]:
    """What the runs are ranked by comes first, then what shows an overfit or a collapse, then the losses."""
    columns = _metric_columns(board.metric, lambda row: row.score, drop=0) if board.metric else []
    shown = {board.metric.name if board.metric else None}
    for score_of in (_chosen_without_goal, lambda row: row.result.evaluation):
        if (score := next(filter(None, map(score_of, board.given)), None)) and score.name not in shown:
            columns += _metric_columns(score, score_of, drop=6)
    return with_values(columns + [LOSS] * (names.LOSS not in shown), board.given)


def _chosen_without_goal(row: Standing) -> Score | None:
    headline = row.run.headline
    return row.result.headline if headline and headline.chosen and headline.goal is None else None


def _metric_columns(
    metric: Score, score_of: Callable[[Standing], Score | None], drop: int
) -> list[RunColumn]:
    name = "eval" if metric.name == names.EVAL_LOSS else short_name(metric.name)
    at = _figure("at", score_of, "best_step", drop + 2)
    if metric.counts_best:
        last = _figure("last eval" if name == "eval" else "last", score_of, "last", drop + 1)
        return [_figure(f"best {name}", score_of, "best", drop), at, last]
    recent = _figure(f"recent {name}", score_of, "recent", drop)
    if name == names.LOSS:
        return [recent, _figure("last loss", score_of, "last", drop=5)]
    return [recent, _figure("best", score_of, "best", drop + 1), at]


def setting_columns(board: Leaderboard) -> list[RunColumn]:
    """Those that the labels show already are the first to be dropped."""

    def column(name: str) -> RunColumn:
        is_shown = all(
            f"{name}={row.settings[name]}" in row.label for row in board.given if name in row.settings
        )
        return Column(
            plain(name),
            lambda row: _sort_key(row.settings[name]) if name in row.settings else None,
            lambda key: plain(key[1]),
            numeric=False,
            drop=9 if is_shown else 4,
        )

    return list(map(column, board.settings[:MAX_SETTINGS]))


def _sort_key(text: str) -> tuple[float, str]:
    try:
        return float(text), text
    except ValueError:
        return 0.0, text


def name_column(board: Leaderboard) -> list[RunColumn]:
    """The name that `--run` takes, unless that is each run's label."""
    if all(row.label == row.run.name for row in board.given):
        return []
    return [Column("name for --run", lambda row: row.run.name, plain, numeric=False, drop=7, may_crop=False)]


def status_columns(board: Leaderboard) -> list[RunColumn]:
    """Each run's latest values, with no ranking. Names that are short and distinct stand first."""
    headlines = (row.run.headline for row in board.given)
    own = dict.fromkeys(each.name for each in headlines if each and each.name not in names.ALL)

    def headline(name: str) -> RunColumn:
        column = _figure(short_name(name), lambda row: row.result.headline, "last", drop=0)
        return replace(
            column,
            value=lambda row: column.value(row) if getattr(row.run.headline, "name", "") == name else None,
        )

    first, last = LABEL, name_column(board)
    if (
        last
        and all(len(row.run.name) <= SHORT_CHARS for row in board.given)
        and len({row.run.name for row in board.given}) == len(board.given)
    ):
        first = replace(last[0], title="run")
        last = [replace(LABEL, title="differs in", value=lambda row: row.label if row.settings else None)]
    return [
        first,
        replace(STATE, value=lambda row: row.run.state),
        replace(STEP, text=None),
        *map(headline, own),
        LOSS,
        _figure("best eval", lambda row: row.result.evaluation, "best", drop=0),
        RATE,
        replace(CAUSE, value=lambda row: _cause(row) or row.result.fault or row.result.caveat),
        *last,
    ]
