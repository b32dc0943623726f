"""Drops the old heartbeats and stacks that a replay does not need to find a hang."""

import numpy as np
from numpy.typing import NDArray

from dmon.model.reading.rank_process import (
    BEAT_STEP,
    BEAT_TIME,
    COLLECTIVES,
    MOVING,
    NEXT_S,
    OUT_BYTES,
    PLACE,
    REPEATED_S,
    RankProcess,
    late_s,
)
from parsers.events import Floats

Mask = NDArray[np.bool_]

# Enough for any verdict on the present.
NEWEST_BEATS = 16
# Heartbeats decide a verdict only once a step has lasted somewhat longer than this, and longer than this many
# usual steps, which the last figure's number of steps must show.
PAUSE_S, PAUSE_STEPS, MIN_STEPS = 10.0, 2, 10
# A rank that spins has a new stack at each heartbeat. This many outlast the wait for a verdict.
STACKS_OF_A_STALL = 60


def thin_beats(proc: RankProcess, keep_rows: bool) -> bool:
    """Returns whether anything was dropped. With `keep_rows`, only stacks are."""
    if len(proc.beats) <= NEWEST_BEATS or proc.beat_bytes < 2 * proc.thinned_bytes:
        return False
    before, beats = proc.beat_bytes, proc.beats.data.copy()
    is_old = np.arange(rows := len(proc.beats)) < rows - NEWEST_BEATS
    has_moved = (beats[MOVING] == 1) | (np.diff(beats[BEAT_STEP], prepend=0) != 0)
    is_still = _lasts(has_moved.cumsum(dtype=np.float64), beats, PAUSE_S) & (beats[MOVING] != 1)
    _drop_stacks(proc, beats, is_still)
    if not keep_rows:
        beats = _without_usual_steps(proc, _without_repeats(beats, is_old, is_still))
    proc.keep_beats(beats)
    return len(proc.beats) < rows or proc.beat_bytes < before


def _lasts(keys: Floats, beats: Floats, seconds: float | Floats) -> Mask:
    """For each heartbeat, whether it is one of a stretch with one key that lasts this long."""
    firsts = np.flatnonzero(np.diff(keys, prepend=np.nan))
    counts = np.diff(firsts, append=len(keys))
    lengths = beats[BEAT_TIME, firsts + counts - 1] - beats[BEAT_TIME, firsts]
    return np.asarray(np.repeat(lengths, counts) >= seconds)


def _drop_stacks(proc: RankProcess, beats: Floats, is_still: Mask) -> None:
    """A rank at work keeps only its phase, and one that stands still its first stacks and its last."""
    without_stack: dict[tuple[str | None, ...], int] = {}
    seen, last = 0, -1
    for row, place in enumerate(beats[PLACE, :-1].astype(int).tolist()):
        if not is_still[row]:
            phase, _, gpu_state, _, activity, line = proc.places[place]
            key, seen = (phase, gpu_state, activity), 0
            if key not in without_stack:
                without_stack[key] = len(proc.places)
                proc.places.append((phase, None, gpu_state, None, activity, line))
            beats[PLACE, row] = without_stack[key]
        elif (seen := seen + (place != last)) > STACKS_OF_A_STALL and not np.isnan(beats[MOVING, row]):
            beats[PLACE, row] = beats[PLACE, row - 1]
        last = place


def _without_repeats(beats: Floats, is_old: Mask, is_still: Mask) -> Floats:
    """Of heartbeats that say the same, the first and the last. The first notes how long it was repeated."""
    # A rank that rests for less than a pause is at work.
    beats[MOVING, is_old & ~is_still] = 1
    said = np.nan_to_num(beats[[BEAT_STEP, MOVING, PLACE, NEXT_S, COLLECTIVES, OUT_BYTES]], nan=-1)
    said[-2:] *= is_still
    repeats = (np.diff(said) == 0).all(axis=0) & (late_s(beats) < PAUSE_S) & is_old[1:]
    kept = np.ones(len(is_old), dtype=np.bool_)
    kept[1:-1] = ~(repeats[:-1] & repeats[1:])
    rows = np.flatnonzero(kept)
    before_gaps = rows[:-1][np.diff(rows) > 1]
    after_gaps = rows[1:][np.diff(rows) > 1]
    beats[REPEATED_S, before_gaps] = beats[BEAT_TIME, after_gaps] - beats[BEAT_TIME, before_gaps]
    return beats[:, kept]


def _without_usual_steps(proc: RankProcess, beats: Floats) -> Floats:
    steps, times = beats[BEAT_STEP], beats[BEAT_TIME]
    is_new = times > proc.thinned_until
    starts = np.flatnonzero((np.diff(steps, prepend=np.nan) > 0) & is_new)
    step_s = np.diff(times[starts]) / np.diff(steps[starts]).clip(1)
    usual_s = float(np.sort(step_s)[len(step_s) // 2]) if len(step_s) >= MIN_STEPS else 0.0
    kept = _lasts(steps, beats, np.where(is_new, max(PAUSE_S, PAUSE_STEPS * usual_s), PAUSE_S))
    # The step that is under way may yet become a pause.
    kept |= steps == steps[-1]
    kept[-NEWEST_BEATS:] = True
    kept[0] |= bool(proc.start.log_every)
    before_pauses = np.flatnonzero(late_s(beats) >= PAUSE_S)
    kept[before_pauses] = kept[before_pauses + 1] = True
    # The beats that are dropped must not look like beats that never came.
    rows, next_s = np.flatnonzero(kept), beats[NEXT_S]
    before_next = rows[1:] - 1
    next_s[rows[:-1]] = times[before_next] - times[rows[:-1]] + next_s[before_next]
    proc.thinned_until = float(times[-NEWEST_BEATS:][0])
    return beats[:, kept]
