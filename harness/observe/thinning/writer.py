"""The log of a rank that runs with `--log-every`."""

from collections.abc import Iterator

from harness.jsonl.writer import LogWriter, Record
from harness.observe.thinning.beats import BeatThinner
from harness.observe.thinning.gpus import GpuThinner
from harness.observe.thinning.steps import StepThinner

# A rank has stood still for this long when its GPU is read again. Waits for a save mostly end sooner.
STUCK_S = 30.0
# The first step includes start-up, so it takes two to tell how long a step may last.
ANNOUNCED_STEPS = 2
# The significant digits of a step record's figures. Its loss stays exact.
DIGITS = {"time": 14, "lr": 7, "grad_norm": 5, "step_s": 5, "data_s": 3, "wait_s": 3}


class ThinningWriter(LogWriter):
    """Passes steps, heartbeats and GPU readings through their thinners. Each kind comes on one thread."""

    def __init__(self, every: int) -> None:
        super().__init__()
        self.every = every
        self._steps, self._beats, self._gpus = StepThinner(every), BeatThinner(every), GpuThinner(every)
        self.start_fields = {"log_every": every, "gpu_every_s": self._gpus.every_s}

    def _write_now(self, record: Record) -> None:
        records, brief_time = [record], {"time": round(record["time"], 2)}
        if record["event"] == "beat":
            records = self._beats.feed(record | brief_time)
        elif record["event"] == "gpu":
            records = self._gpus.feed(record | brief_time, is_stuck=self._beats.still_s >= STUCK_S)
        elif record["event"] == "end":
            records = [*self._beats.finish(), *self._gpus.finish(), record]
        for each in records:
            super()._write_now(each)

    def _records(self) -> Iterator[Record]:
        first_times: list[float] = []
        for record in super()._records():
            if record["event"] == "step" and len(first_times) < ANNOUNCED_STEPS:
                first_times.append(record["time"])
                early = {"first_step_at": first_times[0], "step_s": record.get("step_s")}
                yield {"event": "info", "time": record["time"], **early}
            yield from map(_shortened, self._steps.feed(record))
        yield from map(_shortened, self._steps.finish())


def _shortened(record: Record) -> Record:
    if record["event"] != "step":
        return record
    figures = {name: value for name, value in record.items() if name in DIGITS and type(value) is float}
    return record | {name: float(f"{value:.{DIGITS[name]}g}") for name, value in figures.items()}
