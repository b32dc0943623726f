"""The keys that play, pause and seek through a run's history."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from dmon.live import Playback, Timeline, Update

# Runs on the monitor's thread. Returning None goes to the end of a replay, or back to a live run's present.
Move: TypeAlias = Callable[[Playback, Timeline], Playback | None]

SEEK_SHARE = 0.05
FOOTER_KEYS = [("space", "play"), ("[]", "seek"), ("a", "alert"), ("}", "end")]


def move_for(key: str, update: Update) -> Move | None:
    alerts = [event.position for event in update.all_events if event.kind in ("alert", "failure")]
    moves: dict[str, Move] = {
        "space": Playback.toggled,
        "<": lambda playback, line: playback.shifted(faster=False),
        ">": lambda playback, line: playback.shifted(faster=True),
        ",": pause_at(lambda at, line: line.stepped(at, -1)),
        ".": pause_at(lambda at, line: line.stepped(at, 1)),
        "[": _seek_by(-SEEK_SHARE),
        "]": _seek_by(SEEK_SHARE),
        "a": pause_at(lambda at, line: min((each for each in alerts if each > at), default=at)),
        "A": pause_at(lambda at, line: max((each for each in alerts if each < at), default=at)),
        "{": pause_at(lambda at, line: line.start),
        "}": lambda playback, line: None,
    }
    # A live run has nothing to play until it is rewound, and a stray space must not pause it.
    return None if key in ("space", "<", ">") and update.playback is None else moves.get(key)


def pause_at(target: Callable[[float, Timeline], float]) -> Move:
    """`target` gives the new position from the current one."""
    return lambda playback, line: replace(playback.at(target(playback.position, line), line), playing=False)


def seek_to(share: float) -> Move:
    return lambda playback, line: playback.at(line.start + share * (line.end - line.start), line)


def _seek_by(share: float) -> Move:
    return lambda playback, line: playback.at(playback.position + share * (line.end - line.start), line)
