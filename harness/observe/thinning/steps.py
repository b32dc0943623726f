"""Keeps one record in N steps, without losing the step that went wrong."""

import math
import re
from statistics import fmean, median

from harness.jsonl.writer import Record

# Written as the interval's mean, so that tokens over step_s is still the true rate.
AVERAGED = ("tokens", "samples", "step_s", "data_s", "wait_s")
# A spike stands this many median deviations above its interval's median: four sigma of normal noise.
SPIKE_DEVIATIONS = 6.0
# And this share above it, since a very smooth curve has next to no deviation.
SPIKE_SHARE = 0.2
# Every reading of these is kept, such as `eval_loss` and `Loss/val`.
EVALUATION_LOSS = re.compile(r"(?=.*loss).*(?<![a-z])(e?val|test|dev(?![a-z]))", re.IGNORECASE)


class StepThinner:
    """Holds back the records of an interval of steps, and gives out those that stand for it."""

    def __init__(self, every: int) -> None:
        self._every = every
        self._steps: list[Record] = []
        self._metrics: dict[str, Record] = {}
        self._loss_before: float | None = None

    def feed(self, record: Record) -> list[Record]:
        """The records to write, now that this one has come."""
        if record["event"] == "step":
            self._steps.append(record)
            return self.finish() if record["step"] % self._every == 0 else []
        if record["event"] == "metrics" and not any(map(EVALUATION_LOSS.match, record["metrics"])):
            return self._hold_metrics(record)
        return [record]

    def finish(self) -> list[Record]:
        """Close the interval: its metrics, its spike or first NaN if it has one, and its last step."""
        held = {id(record): record for record in self._metrics.values()}
        records = list(held.values())
        if self._steps:
            last = self._steps[-1]
            records += [step for step in self._outliers() if step is not last]
            records.append(last | self._summary())
            self._loss_before = last.get("loss")
        self._steps, self._metrics = [], {}
        return records

    def _hold_metrics(self, record: Record) -> list[Record]:
        """Keep each name's latest reading, or its first that is not finite."""
        if not self._steps:  # Logged with the step that was just written, or before any.
            return [record]
        for name in record["metrics"]:
            held = self._metrics.get(name)
            if held is None or math.isfinite(held["metrics"][name]):
                self._metrics[name] = record
        return []

    def _summary(self) -> Record:
        columns = {name: [step[name] for step in self._steps if name in step] for name in AVERAGED}
        means = {name: fmean(values) for name, values in columns.items() if values}
        summary = {name: int(mean) if mean.is_integer() else mean for name, mean in means.items()}
        if vram := [step["vram_bytes"] for step in self._steps if "vram_bytes" in step]:
            summary["vram_bytes"] = max(vram)
        return summary

    def _outliers(self) -> list[Record]:
        steps = [step for step in self._steps if "loss" in step]
        if not steps:
            return []
        before = steps[0]["loss"] if self._loss_before is None else self._loss_before
        broken = [step for step in steps if not math.isfinite(step["loss"])]
        if broken:
            is_new = self._loss_before is None or math.isfinite(before)
            return broken[:1] if is_new else []
        # The loss before the interval joins in: it steadies a short one, and a steep fall is no spike.
        losses = [step["loss"] for step in steps] + ([before] if math.isfinite(before) else [])
        usual = median(losses)
        deviation = median(abs(loss - usual) for loss in losses)
        margin = max(SPIKE_DEVIATIONS * deviation, SPIKE_SHARE * abs(usual))
        worst = max(steps, key=lambda step: step["loss"])
        return [worst] if worst["loss"] > usual + margin and worst["loss"] != before else []
