"""What a step costs one rank or several, by phase and by line, over some of their records."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dmon.model.reading.profile_track import first_step, step_seconds, summed, summed_lines
from dmon.model.reading.rank_process import RankProcess
from dmon.profile.values import SourceLine, Wait
from parsers.events import ProfileRecord

# Of more ranks than this, an even choice stands for all where lines are summed. Phases always count all.
SAMPLED_RANKS = 32
# A line runs beside the GPU, and costs the step little, if the GPU is busy for this share of its time.
OVERLAPS = 0.75
# A line belongs to a phase that has this share of its time.
MAIN_PHASE = 0.7


class Place(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    function: str


class LineCost:
    """The seconds of a step that one line takes."""

    def __init__(self) -> None:
        self.text, self.in_worker = "", False
        self.by_phase: defaultdict[str, float] = defaultdict(float)
        self.gpu_busy = self.gpu_wait = self.before = 0.0
        # Those in which neither the GPU works nor other ranks are waited for. They make the step longer.
        self.exposed: defaultdict[str, float] = defaultdict(float)

    @property
    def seconds(self) -> float:
        return sum(self.by_phase.values())

    def shown(self, place: Place, share: float) -> SourceLine:
        is_before = self.before > self.seconds / 2
        return SourceLine(
            *place, share, self.text or None, main_phase(self.by_phase), self._wait(), is_before
        )

    def _wait(self) -> Wait | None:
        if self.by_phase.get("sync", 0.0) > self.seconds / 2:
            return "ranks"
        if self.gpu_wait > self.seconds / 2:
            return "gpu"
        if self.gpu_busy >= OVERLAPS * self.seconds:
            return "overlaps_gpu"
        return "worker" if self.in_worker else None


@dataclass(frozen=True, eq=False)
class RankCost:
    """One rank's records. There is at least one."""

    proc: RankProcess
    records: list[ProfileRecord]

    @cached_property
    def steps(self) -> int:
        return sum(record.steps for record in self.records)

    @property
    def span(self) -> tuple[int, int]:
        return first_step(self.records[0]), self.records[-1].step

    @cached_property
    def phases(self) -> dict[str, float]:
        """Seconds a step."""
        return {name: s / self.steps for name, s in summed(map(step_seconds, self.records)).items()}

    @property
    def step_s(self) -> float:
        return sum(self.phases.values())

    @property
    def work_s(self) -> float:
        return self.step_s - self.phases.get("sync", 0.0)


def main_phase(seconds: dict[str, float]) -> str | None:
    return next((phase for phase, own in seconds.items() if own >= MAIN_PHASE * sum(seconds.values())), None)


def costs_of(procs: Iterable[RankProcess], first: float, last: float, until: float) -> list[RankCost]:
    """Of the ranks that have spent any time in those steps."""
    costs = (RankCost(proc, proc.profile.covering(first, last, until)) for proc in procs)
    return [cost for cost in costs if cost.records and cost.step_s > 0]


def mean_phases(costs: list[RankCost]) -> dict[str, float]:
    return {name: seconds / len(costs) for name, seconds in summed(cost.phases for cost in costs).items()}


def sampled(costs: list[RankCost]) -> list[RankCost]:
    count = min(len(costs), SAMPLED_RANKS)
    # Not at a fixed stride, which would pick the same GPU of every node.
    return [costs[index * len(costs) // count + index % (len(costs) // count)] for index in range(count)]


def line_costs(costs: list[RankCost]) -> tuple[dict[Place, LineCost], float]:
    """Each line's mean over the ranks, and the length of a step on the host.

    Phases are timed and lines only sampled, so the samples of each phase divide that phase's time among them.
    """
    costs, found = sampled(costs), defaultdict[Place, LineCost](LineCost)
    hosts = [summed(record.host_s for record in cost.records) for cost in costs]
    for cost, host_s in zip(costs, hosts, strict=True):
        lines = summed_lines(line for record in cost.records for line in record.lines)
        sampled_ms = summed({line.phase: line.ms} for line in lines)
        for line in lines:
            if line.ms and line.source is not None and (source := cost.proc.profile.sources.get(line.source)):
                scale = host_s.get(line.phase, 0.0) / sampled_ms[line.phase] / cost.steps / len(costs)
                total = found[Place(source.file, source.line, source.function)]
                total.text, total.in_worker = source.text, total.in_worker or source.in_worker
                total.by_phase[line.phase] += line.ms * scale
                total.gpu_busy += line.gpu_busy_ms * scale
                total.gpu_wait += line.gpu_wait_ms * scale
                total.before += line.ms * scale * source.is_before
                if line.phase != "sync":
                    total.exposed[line.phase] += max(line.ms - line.gpu_busy_ms, 0) * scale
    step_s = sum(sum(host.values()) / cost.steps for cost, host in zip(costs, hosts, strict=True))
    return dict(found), step_s / len(costs)
