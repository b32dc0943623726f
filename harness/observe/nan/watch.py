"""Looks at each step's loss and gradient norm on the log's thread, so that training never waits for a GPU."""

import math
import time
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from importlib import import_module
from typing import Any

from harness.errors import notify
from harness.observe.loader import LoaderProbe
from harness.observe.loss import LossPart
from harness.observe.nan.samples import Drawn, SampleProbe, Step
from harness.observe.recorder import Recorder
from harness.observe.steps import StepTotals, StepWriter
from harness.patching import probe

# The steps before a NaN whose gradient norm and loss scale are logged with it.
HISTORY = 8

# Each is called once, when the next step ends.
at_next_step: list[Callable[[], object]] = []


class NanWatch:
    """Hands the steps that are not finite to a `Reporter`."""

    def __init__(self, recorder: Recorder, loaders: LoaderProbe, steps: StepWriter) -> None:
        self.recorder, self.loaders, self.samples, self.began = recorder, loaders, SampleProbe(), time.time()
        # Puts one line on the job's console.
        self.say: Callable[[str], None] = lambda line: notify(line, ends_bar=True)
        self.history: deque[Step] = deque(maxlen=HISTORY)
        self.steps, self._is_sound = steps, True
        loaders.on_drawn, steps.on_write = self.samples.note, self.after_step
        recorder.on_failure, self._had_finite_loss = self._log_unfinished, True
        # Set by `--stop-on-nan`. Gives what running the unfinished step again adds to its record.
        self.on_unfinished: Callable[[dict[str, Any], list[Drawn]], dict[str, Any]] | None = None

    @cached_property
    def reporter(self) -> Any:
        from harness.observe.nan.report import Reporter

        return Reporter(self.recorder, self.history, self.began, self.say)

    def stop_on_nan(self, on_stop: Callable[[], object]) -> None:
        import_module("harness.observe.nan.guard").Guard(self, on_stop).install()

    @probe("NaN")
    def note_loss(self, loss: Any, part: LossPart | None) -> None:
        """A loss on the CPU is known before its update, while the weights are still those that gave it."""
        if part and isinstance(part.value, float):
            if self._had_finite_loss and not math.isfinite(part.value):
                from harness.observe.nan import weights

                part.has_finite_weights = weights.are_finite(weights.behind(loss))
            self._had_finite_loss = math.isfinite(part.value)

    @probe("NaN")
    def _log_unfinished(self, error: BaseException | None) -> None:
        if self.samples.recent or self.on_unfinished:
            import_module("harness.observe.nan.unfinished").log(self, error)

    @probe("NaN")
    def after_step(self, totals: StepTotals, loss: Any, norm: Any) -> Callable[[], None]:
        """What the log's thread is to call when it writes the step."""
        while at_next_step:
            at_next_step.pop()()
        drawn = self.samples.of_step(totals, self.loaders.current)
        parts, number = totals.losses[totals.undone :], self.recorder.progress.step + 1
        return partial(self._look, (number, loss, norm, parts, drawn), totals.is_skipped)

    def _look(self, step: Step, is_skipped: bool) -> None:
        number, loss, norm, parts, drawn = step
        loss, norm = loss() if callable(loss) else loss, norm() if callable(norm) else norm
        step, is_finite = (number, loss, norm, parts, drawn), math.isfinite((loss or 0) + (norm or 0))
        if is_skipped or not (is_finite and self._is_sound):
            self._is_sound = self.reporter.look(step, is_skipped)
        self.history.append(step)
