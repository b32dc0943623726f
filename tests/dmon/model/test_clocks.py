"""Rank 1 hangs after step 300, whatever the hosts' clocks do."""

import time

import pytest

from dmon import catalog
from dmon.actions import export
from dmon.catalog import Query
from tests.logs import T0, append, observe, record, snapshot, start

STEPS = 300


def records(rank, error, stuck_s=100, beats_until=None):
    """`error(second)` is how far this rank's clock is off."""

    def at(second):
        return T0 + second + error(second)

    made = [start(rank, 4, at(0), host=f"n{rank}")]
    for second in range(1, (beats_until or STEPS + stuck_s) + 1):
        if second <= STEPS:
            made.append(record("step", at(second), step=second, loss=2.0, step_s=1.0))
        if second % 2 == 0:
            step, is_stuck = min(second, STEPS), second > STEPS
            phase, count = ("sync", step + 1) if is_stuck and rank != 1 else ("data", step)
            made.append(
                record("beat", at(second), step=step, moving=not is_stuck, phase=phase, collectives=count)
            )
    return made


def jump(when, by):
    return lambda second: by * (second >= when)


ERRORS = {
    "drifts back": lambda second: -second / 10,
    "drifts ahead": lambda second: second / 10,
    **{f"{by:+} s at {when}": jump(when, by) for when in (3, 150, 297, 340) for by in (-3600, 25, 3600)},
}


@pytest.mark.parametrize("wrong", [{0}, {2}, {1, 3}, {0, 1, 2, 3}], ids=str)
@pytest.mark.parametrize("error", ERRORS)
def test_a_clock_that_drifts_or_jumps_does_not_move_the_blame(tmp_path, error, wrong):
    for rank in range(4):
        append(
            tmp_path / f"rank{rank}.jsonl", *records(rank, ERRORS[error] if rank in wrong else lambda _: 0)
        )
    found = snapshot(tmp_path).diagnosis
    assert (found.cause, found.rank) == ("hang", 1)
    assert 85 <= int(found.message.split()[2]) <= 115 and " s at step 300" in found.message


@pytest.mark.parametrize("wrong", [{2}, {0, 1, 2, 3}], ids=str)
@pytest.mark.parametrize("when", [150, 310])
@pytest.mark.parametrize("by", [-600, 600])
def test_a_jump_is_no_hang_while_the_log_is_followed(tmp_path, by, when, wrong):
    whole = [records(rank, jump(when, by * (rank in wrong)), stuck_s=100) for rank in range(4)]
    opened, states = None, []
    for first in range(0, len(whole[0]), 5):
        for rank, its in enumerate(whole):
            append(tmp_path / f"rank{rank}.jsonl", *its[first : first + 5])
        query = Query((tmp_path,))
        opened = opened or catalog.open_run(catalog.find(query).runs[0], query, "follow")
        for log in opened.run.logs:
            log.next_poll = 0
        opened.run.refresh(time.time())
        run = opened.snapshot(opened.run.last_write)
        states.append((run.state, run.diagnosis and run.diagnosis.rank))
    assert set(states[:-5]) == {("running", None)}
    assert set(states[-3:]) == {("hung", 1)}


def test_a_host_that_really_falls_silent_is_still_named(tmp_path):
    for rank in range(4):
        made = records(rank, jump(150, 500 * (rank == 2)), beats_until=STEPS + 4 if rank == 3 else None)
        append(tmp_path / f"rank{rank}.jsonl", *made)
    assert snapshot(tmp_path).diagnosis.rank == 3


def test_export_has_the_times_as_they_were_written(tmp_path):
    for rank, by in enumerate([-500, 0, 500, 0]):
        append(tmp_path / f"rank{rank}.jsonl", *records(rank, jump(150, by)))
    rows = [row for row in export.readings(observe(tmp_path).run) if (row.step, row.metric) == (200, "loss")]
    assert sorted(row.time - T0 for row in rows) == [-300, 200, 200, 700]


def test_a_host_whose_clock_jumps_just_before_it_falls_silent_is_named(tmp_path):
    for rank in range(4):
        until = STEPS + 2 if rank == 2 else None
        append(
            tmp_path / f"rank{rank}.jsonl", *records(rank, jump(299, 600 * (rank == 2)), beats_until=until)
        )
    assert snapshot(tmp_path).diagnosis.rank == 2
