"""The `profile` records. Each sums the phases and the stack samples of the steps of a few seconds."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import repeat
from time import perf_counter
from typing import Any

from harness.observe.profile import compiles, estimates, lines, sampling, workers
from harness.observe.profile.lines import Place, Sample
from harness.observe.recorder import Recorder
from harness.patching import probe

# A record covers a quarter of the time since the first step, within these limits, so short jobs have several.
SHORTEST_S, LONGEST_S, SHARE_OF_RUN = 1.0, 10.0, 0.25
# `--log-every` multiplies the longest, up to this.
LONGEST_THINNED_S = 900.0
# In a step that lasts longer, or never ends, samples are dropped so that their number stays bounded.
MAX_SAMPLES = 20_000


@dataclass(slots=True)
class StepEnd:
    """The sums since the process began, as they stood at the end of a step."""

    step: int
    steps: int
    time: float
    host_s: dict[str, float]
    gpu_mark: Any


class ProfileProbe:
    """The time between two marks of the clock, and the samples in it, belong to the phase at the second."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._progress = recorder, recorder.progress
        # Set once the rank trains on a GPU: its clock, and whether a CUDA graph has held a step's passes.
        self.gpu: Any = None
        self.has_replayed = False
        self._compiles = compiles.CompileProbe(lambda: recorder.progress.clock.mark())
        self._workers, self._table = workers.WorkerLines(), lines.LineTable()
        self._host_s: dict[str, float] = {}
        self._marked = self._due = self._began = perf_counter()
        # Samples since the last mark, since the last step, and since the last record.
        self._unmarked: list[Sample] = []
        self._of_step: list[tuple[str, Sample]] = []
        self._samples: list[tuple[str, Sample]] = []
        self._logged = self._last = StepEnd(0, 0, 0.0, {}, None)
        recorder.progress.clock.on_mark = self._on_mark
        recorder.before_end.append(self._finish)

    def _on_mark(self, now: float) -> str:
        progress = self._progress
        phase: str = "compile" if self._compiles.depth else progress.phase
        if progress.is_after_model:
            progress.is_after_model = phase in ("forward", "sync", "compile")
            phase = estimates.AFTER_MODEL if phase == "forward" else phase
        self._host_s[phase] = self._host_s.get(phase, 0.0) + now - self._marked
        self._marked = now
        if self._unmarked:
            samples, self._unmarked = self._unmarked, []
            self._of_step += zip(repeat(phase), samples[: MAX_SAMPLES - len(self._of_step)])
        if not self._compiles.is_installed and compiles.MODULE in sys.modules:
            self._compiles.install()
        return phase

    @probe("profile")
    def end_step(self) -> None:
        if not self._last.steps:  # What the other probes do once, after the first step, belongs to that step.
            self._progress.clock.mark()
        progress, mark, last = self._progress, self.gpu.latest if self.gpu else None, self._last
        is_due = self._marked >= self._due
        # A step that outlasts those before it, as one that compiles does, gets a record of its own.
        if is_due and last is not self._logged and self._marked - last.time > last.time - self._logged.time:
            self._write(self._recorder.log.write)
        self._last = StepEnd(progress.step, last.steps + 1, self._marked, self._host_s.copy(), mark)
        if self._of_step:
            self._samples += self._of_step
            self._of_step = []
        if is_due:
            self._write(self._recorder.log.write)

    def _write(self, write: Callable[..., None]) -> None:
        before, end, samples, self._samples = self._logged, self._last, self._samples, []
        if is_first := not before.steps:
            self._began = end.time
            sampling.hide_low_interval()
            sampler = sampling.Sampler(lambda: self._progress.thread, self._keep, gpu_is_busy=self._is_busy)
            self._recorder.before_end.append(sampler.stop)
        longest_s = min(LONGEST_S * self._recorder.log.every, LONGEST_THINNED_S)
        self._due = end.time + min(max(SHARE_OF_RUN * (end.time - self._began), SHORTEST_S), longest_s)
        self._logged, seen = end, self._workers.take()
        host_s = _difference(before.host_s, end.host_s)
        # These run on the log's thread, which may read source files.
        moves = cache(lambda: estimates.moves(host_s, samples))
        by_phase = ((estimates.phase_of(*each), each[1]) for each in samples)
        listed = cache(lambda: self._table.fields(workers.charged(list(by_phase), seen)))
        write(
            "profile",
            step=end.step,
            steps=end.steps - before.steps,
            first=is_first or None,
            graphs=self.has_replayed or None,
            host_s=lambda: estimates.moved(host_s, moves()),
            gpu_s=lambda: estimates.moved(_gpu_seconds(before.gpu_mark, end.gpu_mark), moves()) or None,
            gpu_idle=partial(_idle_share, samples),
            samples=len(samples),
            sources=lambda: listed()["sources"],
            lines=lambda: listed()["lines"],
            recompiled=self._compiles.take(),
        )
        self.has_replayed = False

    @probe("profile")
    def _finish(self) -> None:
        # A GPU that has not finished by now must not keep the `end` record from the log.
        has_finished = self._last.gpu_mark is None or self._last.gpu_mark.passed is not None
        if self._last is not self._logged and has_finished:
            self._write(self._recorder.log.write_now)

    def _is_busy(self) -> bool | None:
        return self.gpu.is_busy() if self.gpu else None

    def _keep(self, place: Place, seconds: float, gpu_is_busy: bool | None) -> None:
        if len(self._unmarked) < MAX_SAMPLES:
            self._unmarked.append(lines.sample_of(place, seconds, gpu_is_busy))
        self._workers.receive()


def _difference(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    return {phase: seconds - before.get(phase, 0.0) for phase, seconds in after.items() if phase != "startup"}


def _gpu_seconds(before: Any, end: Any) -> dict[str, float]:
    sums = [mark and mark.await_phases() for mark in (before, end)]
    return {} if sums[0] is None or sums[1] is None else _difference(sums[0], sums[1])


def _idle_share(samples: list[tuple[str, Sample]]) -> float | None:
    known = [sample for _, sample in samples if sample.gpu_is_busy is not None]
    idle_s = sum(sample.seconds for sample in known if not sample.gpu_is_busy)
    return round(idle_s / sum(sample.seconds for sample in known), 3) if known else None
