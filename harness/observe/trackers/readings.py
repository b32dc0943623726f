"""Logs the numbers that tools are given, once each, at the observer's own step."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor

from harness import tensors
from harness.errors import notify
from harness.observe import metrics
from harness.observe.recorder import Recorder
from harness.patching import probe

# The observer's own series, and the rates that dmon works out from them. A script's get a prefix.
RESERVED = re.compile(
    r"loss|lr|grad_norm|(tokens|samples)(_per_s(_per_device)?)?|(step|data|wait)_s|v?ram_bytes|update_skipped"
)
PREFIX = "logged_"
# Room for the statistics of each layer, and a bound on names that hold a counter.
MAX_NAMES = 2000
MAX_NAME_CHARS, MAX_DEPTH = 200, 8


class Series(NamedTuple):
    """One name that a script logs."""

    name: str
    # Equal for `acc`, `train/acc` and `Acc/train`.
    words: frozenset[str]
    age: int


# What one step has logged so far: for some words and a value, the series and its tool.
Seen = dict[tuple[frozenset[str], str], tuple[Series, str]]


class Readings:
    """Holds readings back until the first step, since only that tells whether and where a run resumes."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._progress = recorder, recorder.progress
        self._series: dict[str, Series] = {}
        self._held: dict[Series, tuple[str, Any]] = {}
        self._step, self._waits_for_gpu, self._has_warned = -1, False, False
        self._seen: Seen = {}
        recorder.before_end.append(probe("metrics")(self._release_at_end))

    def add(self, tool: str, values: object) -> None:
        given = {}
        for name, value in _numbers(values, "", MAX_DEPTH):
            if name not in metrics.names and (series := self._series.get(name) or self._new_series(name)):
                given[series] = tool, value
        if self._progress.steps_this_attempt:
            self._write(given, self._progress.step)
        else:
            self._held.update(given)
            # For one call, so that later steps cost nothing more.
            vars(self._recorder)["write_step"] = self._write_first_step

    def _new_series(self, name: str) -> Series | None:
        if len(self._series) >= MAX_NAMES:
            if not self._has_warned:
                notify(f"warning: the script logs more than {MAX_NAMES:,} metrics. Later ones are left out.")
            self._has_warned = True
            return None
        words = frozenset(re.findall(r"[^\W_]+", name.lower())) - {"train", "training"}
        logged_as = PREFIX + name if RESERVED.fullmatch(name) else name[:MAX_NAME_CHARS]
        return self._series.setdefault(name, Series(logged_as, words, len(self._series)))

    def _write_first_step(self, fields: dict[str, Any]) -> None:
        del vars(self._recorder)["write_step"]
        held, self._held = self._held, {}
        probe("metrics")(self._write)(held, self._progress.step)
        self._recorder.write_step(fields)

    def _release_at_end(self) -> None:
        """For a rank that never steps. A GPU may have hung by now, so its values are not waited for."""
        if known := {series: each for series, each in self._held.items() if type(each[1]) is float}:
            self._recorder.log.write_now("metrics", step=self._progress.step, metrics=_unseen({}, known))

    def _write(self, given: dict[Series, tuple[str, Any]], step: int) -> None:
        if step != self._step:
            self._step, self._seen, self._waits_for_gpu = step, {}, False
        # Only the log's thread may wait for a value, so from the first such one on, it does the comparing.
        self._waits_for_gpu |= any(type(value) is not float for _, value in given.values())
        unseen = partial(_unseen, self._seen, given)
        if given and (values := unseen if self._waits_for_gpu else unseen()):
            self._recorder.log.write("metrics", step=step, metrics=values)


def _unseen(seen: Seen, given: dict[Series, tuple[str, Any]]) -> dict[str, float]:
    """Without the numbers that this step has already, under this name or under another tool's like it."""
    unseen = {}
    for series, (tool, value) in given.items():
        if (number := value() if callable(value) else value) is None:
            continue
        # One tool may have been given the float32, and the other its double.
        key = series.words, f"{float(number):.6g}"
        first, first_tool = seen.get(key, (series, tool))
        # The older name is kept in any case, so that its curve has no gaps.
        if first_tool == tool or series.age < first.age:
            seen[key], unseen[series.name] = (series, tool), float(number)
    return unseen


def _numbers(values: object, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Nested names are joined with a dot, as W&B joins them."""
    for key, value in list(values.items()) if isinstance(values, Mapping) and depth else ():
        if type(value) is float:
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}.", depth - 1)
        elif (number := _snapshot(value)) is not None:
            yield f"{prefix}{key}", number


def _snapshot(value: Any) -> Any:
    """A float, or what gives one on the log's thread. None for an image, a table, a text or a vector."""
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if isinstance(value, Tensor):
            if value.numel() != 1 or value.is_meta:
                return None
            value = tensors.for_log(tensors.snapshot(value))
            if not isinstance(value, Real):
                return value if isinstance(value, Tensor) or callable(value) else None
        elif type(value).__module__ == "numpy" and value.size == 1:
            value = value.item()
        return float(value) if isinstance(value, Real) else None
    return None
