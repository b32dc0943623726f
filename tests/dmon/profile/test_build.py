"""A run's profile, from made-up records."""

import pytest

from dmon.model.reading import profile_track
from dmon.profile.values import PHASES
from tests.logs import (
    T0,
    USUAL_PHASES,
    append,
    observe,
    profile_of,
    record,
    snapshot,
    write_profile,
    write_run,
)


def run_with(folder, ranks=4, steps=200, change=None):
    write_run(folder, ranks, steps, end=None)
    write_profile(folder, ranks, steps, change=change)
    return folder


def slow_loader(rank, step):
    return {"data": 0.46} if rank == 2 else {"sync": 0.48}


def test_the_phases_add_up_and_each_line_has_the_time_of_its_phases(tmp_path):
    profile = profile_of(run_with(tmp_path))
    assert {phase: profile.phases[phase] for phase in PHASES} == pytest.approx(USUAL_PHASES)
    assert [(line.line, round(line.share, 2)) for line in profile.lines[:3]] == [
        (33, 0.63),
        (31, 0.3),
        (34, 0.05),
    ]
    assert (profile.difference, profile.lines_of_rank, profile.notes) == (None, None, ())


def test_a_slow_ranks_lines_come_first_with_how_it_differs(tmp_path):
    profile = profile_of(run_with(tmp_path, change=slow_loader))
    found = profile.difference
    assert (found.rank, found.phase[0], found.line.function, profile.lines_of_rank) == (
        2,
        "data",
        "decode_jpeg",
        2,
    )
    assert [found.line.share, found.lag] == pytest.approx([0.45 / 1.45] * 2)
    assert profile.phases["data"] == pytest.approx((0.46 + 3 * 0.01) / 4 / 1.45)
    assert profile_of(tmp_path, rank=1).phases["sync"] == pytest.approx(0.48 / 1.45)


def test_a_replay_and_the_last_minute_cover_only_their_steps(tmp_path):
    run_with(tmp_path, change=lambda rank, step: step > 100 and {"eval": 1.0})
    before, whole, recent = (
        profile_of(tmp_path, at=105),
        profile_of(tmp_path),
        profile_of(tmp_path, recent=True),
    )
    assert [(each.first_step, each.last_step) for each in (before, whole, recent)] == [
        (1, 100),
        (1, 200),
        (131, 200),
    ]
    assert [each.phases["eval"] for each in (before, whole, recent)] == pytest.approx([0, 1 / 3, 1 / 2])
    assert recent.phases["other"] == pytest.approx(1.01 / 2)
    assert [period.step_s for period in whole.periods] == pytest.approx([1] * 100 + [2] * 100)


def test_old_records_are_joined_and_no_time_is_lost(tmp_path, monkeypatch):
    run_with(tmp_path, 2, 3000, change=lambda rank, step: step > 1000 and {"other": 1.01})
    exact = profile_of(tmp_path)
    monkeypatch.setattr(profile_track, "JOB_RECORDS", 2)
    joined = profile_of(tmp_path)
    assert len(observe(tmp_path).run.attempts[0].procs[0].profile.records) <= profile_track.RANK_RECORDS
    assert joined.phases == pytest.approx(exact.phases)
    assert [line.share for line in joined.lines] == pytest.approx([line.share for line in exact.lines])
    assert (joined.periods[40].step_s, joined.periods[120].step_s) == pytest.approx((1, 2))


def test_a_new_attempt_has_a_profile_of_its_own_once_it_has_records(tmp_path):
    run_with(tmp_path, 1, 50)
    write_run(tmp_path, 1, 70, first=51, began=T0 + 100, end=None)
    assert profile_of(tmp_path).last_step == 50
    append(
        tmp_path / "rank0.jsonl",
        record("profile", T0 + 120, step=70, steps=19, host_s={"forward": 1, "backward": 3}),
    )
    assert (profile_of(tmp_path).first_step, profile_of(tmp_path).phases["backward"]) == (52, 0.75)
    assert "Earlier attempts are left out" in profile_of(tmp_path).notes[-1]


@pytest.mark.parametrize(
    "fields",
    [
        {"steps": 0},
        {"host_s": {"forward": "nan"}},
        {"host_s": {"forward": -1}},
        {"lines": [[0, "forward"]]},
        {"gpu_idle": 7},
    ],
)
def test_a_damaged_record_is_counted_and_changes_nothing(tmp_path, fields):
    before = profile_of(run_with(tmp_path, 1, 55))
    append(
        tmp_path / "rank0.jsonl",
        record("profile", T0 + 55, **{"step": 55, "steps": 5, "host_s": {}} | fields),
    )
    assert (profile_of(tmp_path), snapshot(tmp_path).bad_lines) == (before, 1)


def test_records_with_no_time_or_an_unknown_source_give_no_wrong_share(tmp_path):
    write_run(tmp_path, 1, 20)
    append(
        tmp_path / "rank0.jsonl", record("profile", T0, step=10, steps=10, host_s={}, lines=[[9, "other", 0]])
    )
    assert profile_of(tmp_path) is None
    append(
        tmp_path / "rank0.jsonl",
        record("profile", T0, step=20, steps=10, host_s={"x": 1}, lines=[[9, "x", 5]]),
    )
    assert (profile_of(tmp_path).phases, profile_of(tmp_path).lines) == (None, ())


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (
            {"other": 1.84},
            "65% of the time is spent in log_norms (train.py:38), outside the model and the optimizer.",
        ),
        ({"checkpoint": 1.0}, "50% of the time is spent in log_norms (train.py:38), saving checkpoints."),
        ({"other": 0.2}, None),
        ({"forward": 9.0}, None),
    ],
)
def test_a_line_outside_training_that_takes_much_time_is_a_hotspot(tmp_path, change, expected):
    assert snapshot(run_with(tmp_path, change=lambda rank, step: change)).hotspot == expected


def test_a_line_in_several_phases_is_given_none_of_them(tmp_path):
    run_with(tmp_path, change=lambda rank, step: {"eval": 1.0, "other": 1.01})
    assert profile_of(tmp_path).lines[0].phase is None
    assert snapshot(tmp_path).hotspot.endswith("(train.py:38), outside the model and the optimizer.")


def test_what_one_rank_does_while_the_others_wait_is_lost_to_the_whole_job(tmp_path):
    profile = profile_of(
        run_with(tmp_path, change=lambda rank, step: {"sync": 1.03} if rank else {"eval": 1.0})
    )
    assert (profile.lost["eval"], profile.phases["eval"]) == pytest.approx((1 / 2, 1 / 8))


def test_one_long_evaluation_is_no_hotspot(tmp_path):
    assert (
        snapshot(run_with(tmp_path, change=lambda rank, step: step == 55 and {"eval": 300})).hotspot is None
    )
