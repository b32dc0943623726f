import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dmon.leaderboard.labels import MAX_CHARS, differing_parts, labels
from dmon.leaderboard.settings import as_text, differing, short_names
from parsers.settings.command_line import from_command_line


@pytest.mark.parametrize(
    ("pattern", "parts"),
    [
        ("llama-7b-instruct-{}-cosine.out", ["lr3e-4", "lr0.001"]),
        ("lightning_logs/{}/metrics.csv", ["version_0", "version_10"]),
        ("a_long_experiment_name_{}", ["lr_0.1_bs_8", "lr_0.2_bs_16"]),
        ("{}", ["train-a.log", "train-b.log"]),
    ],
)
def test_names_keep_the_parts_that_differ(pattern, parts):
    assert differing_parts([pattern.format(part) for part in parts]) == parts


def test_a_label_has_only_the_settings_that_it_needs():
    runs = [{"lr": lr, "warmup_steps": lr * 2, "bs": bs} for lr in "12" for bs in "34"]
    assert labels(list("abcd"), runs) == ["lr=1 bs=3", "lr=1 bs=4", "lr=2 bs=3", "lr=2 bs=4"]


def test_names_tell_apart_equal_settings_and_stand_in_for_unknown_ones():
    runs = [{"lr": "1"}, {"lr": "1"}, {"lr": "2"}, {}]
    assert labels(["try-a", "try-b", "c", "d"], runs) == ["lr=1 a", "lr=1 b", "lr=2", "d"]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.text("ab1-/. ", min_size=1, max_size=70),
            st.dictionaries(st.sampled_from(["lr", "a_long_name" * 2]), st.text("12", max_size=30)),
        ),
        max_size=12,
    )
)
def test_labels_are_short_and_distinct(runs):
    found = labels([name for name, _ in runs], [each for _, each in runs])
    assert len(set(found)) == len(runs) and all(0 < len(each) <= MAX_CHARS for each in found)


def test_bookkeeping_counts_only_where_nothing_else_differs():
    runs = [{"output_dir": n, "run_name": n, "note": f"2026-01-0{n}_10-00", "seed": n, "lr": n} for n in "12"]
    assert differing(runs) == ["lr", "seed"]
    assert differing([{"output_dir": n, "lr": 1} for n in "12"]) == ["output_dir"]


@pytest.mark.parametrize(
    "name", ["batch_size_per_gpu", "task_name", "rank", "max_time", "data_dir", "model.name"]
)
def test_a_real_setting_is_not_taken_for_bookkeeping(name):
    assert differing([{name: value, "out_dir": value} for value in (0.201506121012, 0.201506121013)]) == [
        name
    ]


def test_a_masked_setting_never_differs():
    assert differing([{"hub_token": None, "lr": 1}, {"hub_token": "***", "lr": 1}, {"lr": 1}]) == []


def test_a_missing_setting_counts_only_if_it_tells_runs_apart():
    assert differing([{"lr": 1, "dropout": 0.1}, {"lr": 1}, {}]) == ["dropout"]
    assert differing([{"lr": 1, "dropout": 0.1}, {"lr": 2}]) == ["lr"]
    assert differing([{"lr": 1, "plugin": None}, {"lr": 1}]) == []


def test_names_and_values_are_written_short():
    assert short_names(["optim.learning_rate", "a.depth", "b.depth", "model.name"]) == {
        "optim.learning_rate": "lr",
        "a.depth": "a.depth",
        "b.depth": "b.depth",
        "model.name": "model",
    }
    values = (3e-4, 2.5e-10, 0.0012345, 0.1, 1000.0, 1, True, None)
    assert [as_text(each, 3) for each in values] == [
        "3e-4",
        "2.5e-10",
        "1.23e-3",
        "0.1",
        "1000",
        "1",
        "true",
        "null",
    ]


def test_a_command_line_stands_in_for_settings():
    argv = ["t.py", "c.yaml", "--lr", "1e-3", "--shift", "-1", "--amp", "--bs=8", "+a.b=x"]
    read = {"script": "t.py", "arg1": "c.yaml", "lr": 0.001, "shift": -1, "amp": True, "bs": 8, "a.b": "x"}
    assert from_command_line(argv) == read


def test_a_long_text_among_the_settings_keeps_only_its_own_word():
    models = ["org/Model-3-8B-Instruct", "org/Model-3-70B-Instruct", "other/Base-v1"]
    runs = [{"lr": rate, "model": model} for rate in ("1e-4", "2e-4") for model in models]
    assert labels(list("abcdef"), runs)[:3] == ["lr=1e-4 8B", "lr=1e-4 70B", "lr=1e-4 other"]
