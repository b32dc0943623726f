"""Ticks are round and evenly spaced. The tests read them off charts of seeded random ranges and sizes."""

import random
import re
from decimal import Decimal
from itertools import pairwise

import numpy as np
import pytest

from tests.logs import snapshot, write_run
from tui.charts.chart import Axes, Series, chart
from tui.charts.chart_view import ChartView
from tui.charts.ticks import count_ticks

CASES = 300
SUFFIXES = {"k": "e3", "M": "e6", "G": "e9", "T": "e12"}


def drawn(x, y, axes, width, height):
    lines = chart([Series(np.array(x, dtype=float), np.array(y, dtype=float), "")], axes, width, height)
    return ["".join(text for text, _ in line) for line in lines]


def number(label):
    return Decimal(label[:-1] + SUFFIXES[label[-1]] if label[-1] in SUFFIXES else label)


def seconds(label):
    return sum(int(part) * 60**place for place, part in enumerate(reversed(label.split(":"))))


def gaps(values):
    return {after - before for before, after in pairwise(values)}


def digits(value):
    return Decimal(value).normalize().as_tuple().digits


def y_chart(y, rows, **options):
    """Its rows from the bottom up, and the label of each row that has one."""
    axes = Axes(0, len(y) - 1, "{:.0f}".format, count_ticks, **options)
    plot = drawn(range(len(y)), y, axes, 60, rows + 2)[-3::-1]
    return plot, {row: number(line.split("┤")[0].strip()) for row, line in enumerate(plot) if "┤" in line}


def are_round_multiples(values):
    (gap,) = gaps(values)
    return digits(gap) in ((1,), (2,), (5,)) and values[0] % gap == 0


def rows_with_dots(plot, column):
    return [row for row, line in enumerate(plot) if "\u2800" < line[column] <= "\u28ff"]


@pytest.mark.parametrize("from_zero", [False, True])
def test_a_linear_y_axis_has_round_ticks_a_fixed_number_of_rows_apart(from_zero):
    chance, heights = random.Random(1), []
    for _ in range(CASES):
        low = chance.choice([0, 1, 1, 1, -1]) * 10 ** chance.uniform(-8, 12)
        high = low + (abs(low) or 1) * 10 ** chance.uniform(-5, 3)
        rows = chance.choice([2, 3, 4, 5, chance.randint(6, 50)])
        plot, ticks = y_chart([low, high], rows, from_zero=from_zero)
        assert len(gaps(ticks)) == 1, plot
        assert are_round_multiples(list(ticks.values())), plot
        assert not set("↑↓") & set("".join(plot))
        assert low < 0 or min(ticks.values()) >= 0
        assert low < 0 or not from_zero or ticks[0] == 0
        if rows >= 8 and not from_zero:
            heights.append(sum(bool(re.search("[\u2801-\u28ff]", line)) for line in plot) / rows)
    # Even ticks cost the curve little of its height.
    assert from_zero or (min(heights) >= 0.6 and np.mean(heights) > 0.85)


def test_a_log_axis_has_round_ticks_a_fixed_number_of_rows_apart():
    chance = random.Random(2)
    for _ in range(CASES):
        low = 10 ** chance.uniform(-9, 6)
        high, rows = low * 10 ** (10 ** chance.uniform(-2, 1.3)), chance.randint(2, 50)
        plot, ticks = y_chart([low, high], rows, log=True)
        values = list(ticks.values())
        assert len(gaps(ticks)) == 1, plot
        assert not set("↑↓") & set("".join(plot))
        is_short = all(len(digits(value)) == 1 or digits(value) in ((1, 5), (2, 5)) for value in values)
        assert is_short or are_round_multiples(values), plot


@pytest.mark.parametrize("log", [False, True])
def test_a_reading_that_equals_a_tick_is_drawn_in_that_ticks_row(log):
    chance = random.Random(3)
    for _ in range(CASES // 3):
        low, rows = 10 ** chance.uniform(-3, 3), chance.randint(4, 40)
        high = low * 10 ** chance.uniform(0.1, 3)
        for row, tick in y_chart([low, high], rows, log=log)[1].items():
            if low <= tick <= high:
                plot, _ = y_chart([low, high, *[float(tick)] * 6], rows, log=log)
                assert rows_with_dots(plot, -1) == [row], plot


@pytest.mark.parametrize("axis", ["step", "tokens", "time"])
def test_an_x_axis_has_round_even_ticks_with_a_label_under_each(tmp_path, axis):
    write_run(tmp_path, 1, 2)
    run, chance = snapshot(tmp_path), random.Random(4)
    for _ in range(CASES):
        left = chance.choice([0, 1, 10 ** chance.uniform(0, 7 if axis == "time" else 10)])
        x, width = [left, left + 10 ** chance.uniform(0.5, 7)], chance.randint(30, 250)
        *_, line, rule = drawn(x, [1, 2], ChartView(axis).axes(run, [np.array(x)]), width, 8)
        columns = [column for column, char in enumerate(line) if char == "┬"]
        labels = list(re.finditer(r"[^─ ]+", rule))
        assert all(each.start() <= at < each.end() for each, at in zip(labels, columns, strict=True)), rule
        values = [(seconds if axis == "time" else number)(each[0]) for each in labels]
        assert len(values) >= 2 or width < 100, rule
        if len(values) >= 2:
            assert max(gaps(columns)) - min(gaps(columns)) <= 1
            (gap,) = gaps(values)
            if axis == "time":
                assert values[0] % gap == 0
                assert 86_400 % gap == 0 or are_round_multiples([Decimal(v) / 86_400 for v in values])
            else:
                assert are_round_multiples(values), rule


def test_an_event_on_a_tick_does_not_move_its_label():
    plain = Axes(0, 300, "{:.0f}".format, count_ticks)
    marked = Axes(0, 300, "{:.0f}".format, count_ticks, events=[(100, ("◆", "")), (203, ("▲", ""))])
    without, with_events = (drawn([0, 300], [1, 2], axes, 60, 8) for axes in (plain, marked))
    assert with_events[-1] == without[-1]
    assert without[-2][with_events[-2].index("◆")] == "┬"
