import pytest

from tests.commands import steps_text
from tests.tui.reports import runs_of


def test_compare_keeps_the_order_given(dmon, sweep):
    runs = runs_of(dmon("compare", "logs/slow", "logs/fast", "--json"))
    assert [run["name"] for run in runs] == ["slow", "fast"]
    assert [run["speedup"] for run in runs] == pytest.approx([1, 1.6])
    assert [run["scaling_efficiency"] for run in runs] == pytest.approx([1, 0.8])
    assert [run["common_step"] for run in runs] == [20, 20]
    assert (
        runs[1]["common_loss"]
        == runs_of(dmon("status", "logs/fast", "--json", "--at", 20))[0]["loss"]["last"]
    )
    title, first, second = dmon("compare", "logs/fast", "logs/slow").out.splitlines()
    assert "loss at 20" in title and first.startswith("fast") and second.endswith("125%")


def test_compare_says_what_it_cannot_compare(dmon, tmp_path):
    (tmp_path / "a.log").write_text(steps_text(1, 5))
    (tmp_path / "b.log").write_text(steps_text(11, 15))
    out = dmon("compare", "a.log", "b.log").out
    assert "no speed-up" in out and "no step with a loss in common" in out
