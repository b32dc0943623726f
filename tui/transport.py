"""The keys that move through a run's history."""

from collections.abc import Callable
from dataclasses import replace

from dmon.live import Playback, Timeline, Update

Move = Callable[[Playback, Timeline], Playback | None]

SEEK_SHARE = 0.05


def move_for(key: str, update: Update) -> Move | None:
    alerts = [mark.position for mark in update.all_events if mark.kind in ("alert", "failure")]

    def paused(position: Callable[[float, Timeline], float]) -> Move:
        return lambda playback, line: replace(
            playback.at(position(playback.position, line), line), playing=False
        )

    def sought(share: float) -> Move:
        return lambda playback, line: playback.at(playback.position + share * (line.end - line.start), line)

    moves: dict[str, Move] = {
        "space": Playback.toggled,
        "<": lambda playback, line: playback.shifted(faster=False),
        ">": lambda playback, line: playback.shifted(faster=True),
        ",": paused(lambda at, line: line.stepped(at, -1)),
        ".": paused(lambda at, line: line.stepped(at, 1)),
        "[": sought(-SEEK_SHARE),
        "]": sought(SEEK_SHARE),
        "a": paused(lambda at, line: min((each for each in alerts if each > at), default=at)),
        "A": paused(lambda at, line: max((each for each in alerts if each < at), default=at)),
        "{": paused(lambda at, line: line.start),
        "}": lambda playback, line: None,
    }
    # Space would stop a live run's screen by accident, and there is nothing yet to play.
    return None if key in ("space", "<", ">") and update.playback is None else moves.get(key)


def seek_to(share: float) -> Move:
    return lambda playback, line: playback.at(line.start + share * (line.end - line.start), line)
