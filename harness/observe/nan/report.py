"""Logs the step at which a rank's loss or gradient norm stops being finite, and prints the job's one line."""

import math
import operator
import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any

from harness.observe.loss import LossPart
from harness.observe.nan.exchange import FileExchange
from harness.observe.nan.samples import Drawn, Step
from harness.observe.recorder import Recorder

# A loss scaler skips a bad batch and trains on. A loss that is not finite in so many steps in a row stays so.
SCALED_STEPS = 5
# A loss scaler halves its scale at each step that it skips, so it has tried every scale in this many.
SCALER_STEPS = 40
# Once it has found a scale, it seldom skips more than three in a row.
LOGGED_SKIPS = 8
# A loss has blown up if it has grown by this factor in the last few steps, or beyond this size.
BLOWN_FACTOR, BLOWN_LOSS = 100, 1e15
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
        self.exchange = FileExchange(recorder, began)
        # The steps in a row that were not finite, and the record of the first.
        self._length, self._first = 0, dict[str, Any]()
        self._line: dict[str, Any] | None = None
        self._has_decided = threading.Lock()
        # The steps in a row that a loss scaler has skipped, and the record of the first.
        self._skips, self._first_skip = 0, dict[str, Any]()
        self._was_blowing_up = False

    def look(self, step: Step, is_skipped: bool) -> bool:
        """Whether the step was sound and made its update. An overflow under a loss scaler is no NaN."""
        _, loss, norm, parts, _ = step
        is_scaled = any(part.scale is not None for part in parts)
        self._skips = self._skips + 1 if is_skipped else 0
        if is_skipped:
            self._note_skip(step)
        if is_finite(loss) and (is_scaled or is_finite(norm)):
            self._length = 0
            return not is_skipped
        self._length += 1
        if self._length == 1:
            self._first = self.fields(step)
            # One finite micro-batch vouches for the weights.
            if not any(is_finite(part.value) for part in parts) and not is_finite(loss):
                self._first |= self.of_weights(step, parts[0].has_finite_weights if parts else None)
            self._recorder.log.write_now("nonfinite", **self._first)
        if self._line is None and self._length >= (SCALED_STEPS if is_scaled else 1):
            self._announce(self._first)
        return False

    def _note_skip(self, step: Step) -> None:
        """Gradients may overflow at every scale while the loss stays finite. No one batch is at fault."""
        if self._skips == 1:
            self._first_skip = self.fields(step) | {"indices": None, "skipped": []}
        elif self._skips <= LOGGED_SKIPS:
            self._first_skip["skipped"].append([step[0], _scale(step[3])])
        if self._skips == LOGGED_SKIPS and is_finite(step[1]):
            self._recorder.log.write_now("nonfinite", **self._first_skip)
        if self._skips == SCALER_STEPS and self._line is None:
            self._announce(self._first_skip)

    def of_weights(self, step: Step, are_finite: bool | None) -> dict[str, Any]:
        """The fields for a loss that the update before it has spoiled, or may have."""
        last = next((each for each in self._history if each[0] == step[0] - 1), None)
        is_vouched = last is None or last[2] is not None or _scale(last[3]) is not None
        if are_finite or (are_finite is None and is_vouched):
            return {}
        state = "unknown" if are_finite is None else "spoiled"
        return {"weights": state, "indices_before": last and indices_of(last[4])}

    def fields(self, step: Step) -> dict[str, Any]:
        """Those of a `nonfinite` record."""
        if self._line is None:
            self._was_blowing_up = _blows_up([loss for _, loss, *_ in [*self._history] if loss is not None])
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
            "before": [[each, *values] for each, *values in before if values != [None, None]],
        }

    def _announce(self, record: dict[str, Any]) -> None:
        """The all-reduce spreads a NaN, so the line is left to the rank that had it first."""
        self._line = record
        self.exchange.post("first", record["step"], int(is_finite(record["loss"])))
        self._recorder.before_end.append(lambda: self._decide(ENDING_S))
        with suppress(RuntimeError):  # Python is exiting, and starts no more threads.
            threading.Thread(target=self._decide, args=[SETTLE_S], name="harness-nan", daemon=True).start()

    def _decide(self, seconds: float) -> None:
        posts, rank, record = (
            self.exchange.wait("first", self.exchange.size, seconds),
            self._recorder.rank,
            self._line,
        )
        ranks = sorted(each for each in posts if posts[each] == min(posts.values()))
        if record is None or ranks[0] != rank.rank:
            return
        with self._has_decided:
            if self.exchange.read("said"):
                return
            self.exchange.post("said")
            if "skipped" in record:
                since = f"{SCALER_STEPS} updates in a row, from step {record['step']:,}"
                self.say(f"the loss scaler has skipped {since}; {self.hint()}")
                return
            name = "grad_norm" if is_finite(record["loss"]) else "loss"
            what = f"the {'loss' if name == 'loss' else 'gradient norm'} is {record[name]}"
            # The norm is of gradients that have been averaged, and points to no rank.
            where = self.place(ranks, record) if name == "loss" or rank.world_size == 1 else ""
            self.say(f"{what} at step {record['step']:,}{where}; {self.hint()}")

    def place(self, ranks: list[int], record: dict[str, Any]) -> str:
        """For this rank's record, where it is the first of the `ranks` that are at fault."""
        where = f" on rank {ranks[0]} ({socket.gethostname()})" if self.exchange.size > 1 else ""
        where = f" on {len(ranks):,} of {self.exchange.size:,} ranks" if len(ranks) > 1 else where
        if self._was_blowing_up:
            return f"{where}, after the loss had been blowing up"
        own, before = (_samples(record.get(key)) * (len(ranks) == 1) for key in ("indices", "indices_before"))
        if record.get("weights") == "spoiled":
            return f"{where}, from weights that were not finite after step {record['step'] - 1:,}{before}"
        # The finite loss of another rank vouches for the weights.
        if record.get("weights") and len(ranks) == self.exchange.size:
            return f"{where}{own}, or from the update of step {record['step'] - 1:,}{before}"
        return where + own

    def hint(self) -> str:
        return f"see: dmon status {self._recorder.path.parent}"


def is_finite(value: Any) -> bool:
    """True also where there is no value."""
    return value is None or math.isfinite(value)


def _blows_up(losses: list[Any]) -> bool:
    sizes = [abs(float(loss)) for loss in losses if is_finite(loss)]
    is_rising = len(sizes) > 2 and all(low < high for low, high in pairwise(sizes[-3:]))
    return is_rising and sizes[-1] > min(BLOWN_FACTOR * max(sizes[:2]), BLOWN_LOSS)


def _samples(indices: list[int | str] | None) -> str:
    if not indices:
        return ""
    more = f" and {len(indices) - SHOWN_INDICES:,} more" if len(indices) > SHOWN_INDICES else ""
    return f", with samples {', '.join(map(str, indices[:SHOWN_INDICES]))}{more}"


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
