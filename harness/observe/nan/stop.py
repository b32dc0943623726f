"""Ends a job for `--stop-on-nan`: the rank at fault saves its batch and prints the line."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

from torch import Tensor

from harness.jsonl.appender import WRITE_EVERY_S
from harness.observe.nan import case_file, report
from harness.observe.nan.calls import Call
from harness.observe.nan.exchange import POLL_S
from harness.observe.nan.names import Models
from harness.observe.nan.origin import Finding, Search
from harness.observe.nan.samples import Drawn, Step
from harness.observe.nan.watch import NanWatch
from harness.observe.recorder import Recorder

# Ranks that share gradients come within a moment of each other. A pipeline's other stages may never come.
ARRIVAL_S = 15.0
# For a second run of the step with every operator checked, and for saving a large model to a slow disk.
WORK_S = 900.0


class Suspicion(IntEnum):
    """How sure a rank is that the NaN is its own, surest first."""

    FOUND = 0
    LOSS = 1
    NONE = 2


@dataclass(frozen=True)
class BadStep:
    """What a rank knows of the step that it stops at."""

    step: Step
    calls: list[Call]
    parameters: list[Tensor]
    # What was seen to be wrong, as the start of a sentence.
    seen: str
    # Why the step cannot be run again, where that is known beforehand.
    obstacle: str | None = None


class Stop:
    """No rank leaves before the file is saved, since a launcher ends all ranks once one has failed."""

    def __init__(self, watch: NanWatch, bad: BadStep) -> None:
        self._recorder, self._reporter, self._bad = watch.recorder, watch.reporter, bad
        self._history, self._exchange = watch.history, watch.reporter.exchange
        self._models = Models(bad.parameters)
        _, _, _, parts, drawn = bad.step
        self._batches = [each.batch for each in report.at_fault(parts, drawn) if each.batch is not None]

    def run(self) -> None:
        exchange, bad, rank = self._exchange, self._bad, self._recorder.rank.rank
        exchange.post("arrived")
        exchange.post("said")
        self._wait_for_log()
        record = self._reporter.fields(bad.step)
        search, loss_is_finite = (
            Search(self._models, self._batches, self._work),
            report.is_finite(record["loss"]),
        )
        if bad.obstacle:
            finding = search.not_repeated(bad.obstacle, loss_is_finite)
        else:
            finding = search.find(bad.calls, loss_is_finite, has_loss=bool(bad.step[3]))
        own = Suspicion.FOUND if finding.is_own else Suspicion.NONE if loss_is_finite else Suspicion.LOSS
        exchange.post("searched", int(own))
        present = len(exchange.wait("arrived", exchange.size, ARRIVAL_S, self._work))
        posts = exchange.wait("searched", present, WORK_S, self._work)
        ranks = sorted(each for each in posts if posts[each] == min(posts.values()))
        is_origin = rank in ranks and (own is not Suspicion.NONE or exchange.size == 1)
        record |= {
            "stopped": bad.seen,
            "origin": is_origin,
            "module": finding.module,
            "detail": finding.detail,
            "repeated": finding.is_repeated,
            "indices": None if finding.clears_batch else record["indices"],
        }
        if rank == ranks[0]:
            self._lead(record, finding, ranks if is_origin else [])
        else:
            self._recorder.log.write_now("nonfinite", **record)
            exchange.wait("saved", 1, WORK_S, self._work)

    def _wait_for_log(self) -> None:
        """Until its thread has come to the step before this one."""
        progress, deadline = self._recorder.progress, time.monotonic() + ARRIVAL_S
        while progress.steps_this_attempt and time.monotonic() < deadline:
            if self._history and self._history[-1][0] >= progress.step:
                return
            time.sleep(POLL_S)

    def _lead(self, record: dict[str, Any], finding: Finding, ranks: list[int]) -> None:
        case = partial(case_file.content, self._models, self._bad.calls, finding.call)
        outcome = _save(self._recorder, record, self._batches, case)
        self._recorder.log.write_now("nonfinite", **record)
        where = self._reporter.place(ranks, record) if ranks else ""
        self._reporter.say(
            f"--stop-on-nan: {self._bad.seen} at step {record['step']:,}{where}. {finding.detail} "
            f"{outcome}; {self._reporter.hint()}"
        )
        time.sleep(2 * WRITE_EVERY_S)  # Every rank's record is then on the disk, even if the rank is killed.
        self._exchange.post("saved")

    def _work(self) -> None:
        """Tells the heartbeat that this is no hang."""
        self._recorder.progress.work += 1


def explain_unfinished(
    watch: NanWatch, record: dict[str, Any], drawn: list[Drawn], calls: list[Call], parameters: list[Tensor]
) -> dict[str, Any]:
    """What running a step's calls again adds to its record, where the script has ended before `backward`."""
    models, batches = Models(parameters), [each.batch for each in drawn if each.batch is not None]
    if (finding := Search(models, batches, lambda: None).find_unfinished(calls)) is None:
        return {}
    record = record | {"module": finding.module, "detail": finding.detail, "repeated": finding.is_repeated}
    outcome = _save(watch.recorder, record, batches, partial(case_file.content, models, calls, finding.call))
    where = watch.reporter.place([watch.recorder.rank.rank], record)
    ended = f"the script ended in step {record['step']:,}{where}"
    watch.say(f"--stop-on-nan: {ended}. {finding.detail} {outcome}; {watch.reporter.hint()}")
    return record


def _save(
    recorder: Recorder, record: dict[str, Any], batches: list[Any], content: Callable[[], dict[str, Any]]
) -> str:
    """Puts the file's path into the record, and says how it went."""
    path = recorder.path.with_name(f"nan-step{record['step']}-rank{recorder.rank.rank}.pt")
    known = {name: record[name] for name in ("step", "indices", "module")}
    try:
        case_file.write(path, {"rank": recorder.rank.rank, **known, "batches": batches, **content()})
    except Exception as error:  # A full disk must not cost the diagnosis.
        return f"The batch could not be saved ({str(error).partition(chr(10))[0]})"
    record["saved"] = str(path)
    return f"Saved {path}"
