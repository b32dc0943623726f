import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tui.charts.chart import Axes, Series, chart
from tui.charts.ticks import count_ticks
from tui.draw.lines import width_of


def draw(y, left=None, right=None, **options):
    x, y = np.arange(1.0, len(y) + 1), np.array(y, dtype=float)
    axes = Axes(left or 0.5, right or len(y) + 0.5, "{:.0f}".format, count_ticks, **options)
    lines = chart([Series(x, y, "")], axes, 107, 12)
    assert {width_of(line) for line in lines} == {107}
    return ["".join(text for text, _ in line) for line in lines]


def labels(rows):
    return [float(row[:6]) for row in rows[:-2] if row[:6].strip()]


@pytest.mark.parametrize("smoothing", [0, 0.15])
@pytest.mark.parametrize(
    ("left", "right", "seen"), [(None, None, 20), (500_001, 750_000, 5), (524_990, 525_010, 1)]
)
def test_no_spike_in_a_million_steps_is_lost_at_any_zoom(left, right, seen, smoothing):
    y = np.ones(1_000_000)
    y[24_999::50_000] = 9
    assert len(draw(y, left, right, smoothing=smoothing)[0][7:].split()) == seen


def test_nan_leaves_a_marked_gap():
    rows = draw([1, 2] * 20 + [np.nan] * 20 + [1, 2] * 20)
    assert "×" * 15 in rows[-2]
    assert {row[52:62] for row in rows[:-2]} == {" " * 10}


@pytest.mark.parametrize("y", [[3.0], [3.0] * 50, [0.0] * 5])
def test_a_constant_or_a_single_point_lies_inside_its_axis(y):
    assert min(labels(draw(y))) < y[0] < max(labels(draw(y)))


def test_an_early_outlier_is_marked_and_left_off_the_scale():
    rows = draw([90_000, *np.linspace(3, 2, 200)])
    assert "↑" in rows[0]
    assert max(labels(rows)) <= 3


def test_a_ceiling_is_a_dashed_line_at_its_value():
    rows = draw([20] * 50, from_zero=True, ceiling=80)
    assert len(next(row for row in rows if row.startswith("    80┤"))[7:].split()) == 50


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.floats(), min_size=1, max_size=30), st.booleans(), st.sampled_from([0, 0.15]))
def test_any_numbers_draw_a_whole_chart(y, log, smoothing):
    assert len(draw(y, log=log, smoothing=smoothing)) == 12
