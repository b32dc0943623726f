"""Logs the step at which a rank's loss or gradient norm stops being finite, and prints the job's one line."""

import math
import operator
import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from harness.observe.loss import LossPart
from harness.observe.nan.board import Board
from harness.observe.nan.samples import Drawn, Step
from harness.observe.recorder import Recorder

# A loss scaler skips a bad batch and trains on. A loss that is not finite in so many steps in a row stays so.
SCALED_STEPS = 5
# A rank looks at its steps several times a second, so by then all ranks with an earlier NaN have posted it.
SETTLE_S = 5.0
# The same for a rank that is ending, since the others then write their logs out at once.
ENDING_S = 1.5
MAX_INDICES, SHOWN_INDICES = 4096, 8


class Reporter:
    """`history` holds the steps before the one that it is given."""

    def __init__(
        self, recorder: Recorder, history: Iterable[Step], began: float, say: Callable[[str], None]
    ) -> None:
        self._recorder, self._history, self.say = recorder, history, say
        self.board = Board(recorder, began)
        # The steps in a row that were not finite, and the record of the first.
        self._length, self._first = 0, dict[str, Any]()
        self._line: dict[str, Any] | None = None
        self._has_decided = threading.Lock()

    def look(self, step: Step) -> bool:
        """Whether the step was sound. A gradient that overflows under a loss scaler is."""
        _, loss, norm, parts, _ = step
        is_scaled = any(part.scale is not None for part in parts)
        if is_finite(loss) and (is_scaled or is_finite(norm)):
            self._length = 0
            return True
        self._length += 1
        if self._length == 1:
            self._first = self.fields(step)
            self._recorder.log.write_now("nonfinite", **self._first)
        if self._line is None and self._length >= (SCALED_STEPS if is_scaled else 1):
            self._announce(self._first)
        return False

    def fields(self, step: Step) -> dict[str, Any]:
        """Those of a `nonfinite` record."""
        number, loss, norm, parts, drawn = step
        before = [
            (earlier, _number(its_norm), _scale(its))
            for earlier, _, its_norm, its, _ in [*self._history]
            if earlier < number
        ]
        return {
            "step": number,
            "loss": _number(loss),
            "grad_norm": _number(norm),
            "loss_scale": _scale(parts),
            "indices": indices_of(at_fault(parts, drawn)),
            "before": [[each, *map(_strict, values)] for each, *values in before if values != [None, None]],
        }

    def _announce(self, record: dict[str, Any]) -> None:
        """The all-reduce spreads a NaN, so the line is left to the rank that had it first."""
        self._line = record
        self.board.post("first", record["step"], int(is_finite(record["loss"])))
        self._recorder.before_end.append(lambda: self._decide(ENDING_S))
        with suppress(RuntimeError):  # Python is exiting, and starts no more threads.
            threading.Thread(target=self._decide, args=[SETTLE_S], name="harness-nan", daemon=True).start()

    def _decide(self, seconds: float) -> None:
        posts, rank, record = (
            self.board.wait("first", self.board.size, seconds),
            self._recorder.rank,
            self._line,
        )
        ranks = sorted(each for each in posts if posts[each] == min(posts.values()))
        if record is None or ranks[0] != rank.rank:
            return
        with self._has_decided:
            if self.board.read("said"):
                return
            self.board.post("said")
            name = "grad_norm" if is_finite(record["loss"]) else "loss"
            what = f"the {'loss' if name == 'loss' else 'gradient norm'} is {record[name]}"
            # The norm is of gradients that have been averaged, and points to no rank.
            where = self.place(ranks, record) if name == "loss" or rank.world_size == 1 else ""
            self.say(f"{what} at step {record['step']:,}{where}; {self.hint()}")

    def place(self, ranks: list[int], record: dict[str, Any]) -> str:
        """For this rank's record, where it is the first of the `ranks` that are at fault."""
        if len(ranks) > 1:
            return f" on {len(ranks):,} of {self.board.size:,} ranks"
        where = f" on rank {ranks[0]} ({socket.gethostname()})" if self.board.size > 1 else ""
        if not (indices := record["indices"]):
            return where
        more = f" and {len(indices) - SHOWN_INDICES:,} more" if len(indices) > SHOWN_INDICES else ""
        return f"{where}, with samples {', '.join(map(str, indices[:SHOWN_INDICES]))}{more}"

    def hint(self) -> str:
        return f"see: dmon status {self._recorder.path.parent}"


def is_finite(value: Any) -> bool:
    """True also where there is no value."""
    return value is None or math.isfinite(value)


def at_fault(parts: list[LossPart], drawn: list[Drawn]) -> list[Drawn]:
    """The micro-batches whose own loss is not finite, or else all."""
    pairs = zip(parts, drawn, strict=True) if len(parts) == len(drawn) > 1 else ()
    return [batch for part, batch in pairs if not is_finite(part.value)] or drawn


def indices_of(drawn: list[Drawn]) -> list[int | str] | None:
    if not drawn or any(batch.indices is None for batch in drawn):
        return None
    indices: list[Any] = []
    for batch in drawn:
        given = batch.indices.tolist() if hasattr(batch.indices, "tolist") else batch.indices
        indices += given if isinstance(given, list | tuple | range) else [given]
    return [_key(index) for index in indices[:MAX_INDICES]]


def _key(index: Any) -> int | str:
    """A data set may take any key."""
    try:
        return operator.index(index)
    except TypeError:
        return str(index)


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def _scale(parts: list[LossPart]) -> float | None:
    return _number(parts[-1].scale) if parts else None


def _strict(value: float | None) -> float | str | None:
    return value if is_finite(value) else str(value)
