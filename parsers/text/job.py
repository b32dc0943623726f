"""Gathers what a text log says of the whole job, and of the ranks that printed it."""

import math

from parsers.events import MAX_RANKS, Event, Facts, Greeting, StepUnit
from parsers.text.axis import Context
from parsers.text.lessons import Lessons, Relearned
from parsers.text.shapes import Plan

# After this many false totals or endings, a file's word on them is not taken again.
_MAX_FALSE_CLAIMS = 3
# Larger counts are not steps, and would not fit the model's integers.
MAX_COUNT = 1e13


def number(text: bytes) -> float:
    return float(text.replace(b",", b""))


def is_count(value: float) -> bool:
    return 0 <= value < MAX_COUNT and not value % 1


class Job:
    """Facts wait until the file shows that it is a job's log: a settings file states totals too."""

    def __init__(self, lessons: Lessons, context: Context) -> None:
        self._lessons, self._context = lessons, context
        self.format: str | None = None
        self.step_unit: StepUnit | None = None
        self.world_size: int | None = None
        # The step past which the total, or the end that the log announced, proves false.
        self.limit = math.inf
        self._total: float | None = None
        self._stated_total: float | None = None
        self._counter_total: float | None = None
        self._takes_stated_total = False
        self._job_id: str | None = None
        self._per_node: int | None = None
        self._ending: tuple[int, float] | None = None
        self._hosts: dict[int, str | None] = {}
        self._greetings: list[Event] = []
        self._told = Facts()

    def rank_of(self, plan: Plan, line: bytes) -> int | None:
        """The global rank that printed a line with rank marks."""
        mark = plan.rank or plan.task or plan.local_rank
        assert mark
        rank = number(line[mark])
        if not plan.rank and plan.task and plan.local_rank:
            local = int(line[plan.local_rank])
            if self._lessons.ranks_per_node <= local < 64:
                self._lessons.ranks_per_node = local + 1
                raise Relearned
            rank = rank * self._lessons.ranks_per_node + local
        return int(rank) if 0 <= rank < MAX_RANKS else None

    def greet(self, rank: int, host: str | None) -> None:
        if rank < MAX_RANKS and (rank not in self._hosts or (host and host != self._hosts[rank])):
            self._hosts[rank] = host
            self._greetings.append(Greeting(rank, host))

    def hear(self, plan: Plan, line: bytes, line_number: int, step: float) -> None:
        """Take in a line's statements."""
        said = {name: line[where] for name, where in plan.statements.items()}
        if "world" in said and 0 < int(said["world"]) <= MAX_RANKS:
            self.world_size = int(said["world"])
        if "per_node" in said:
            self._per_node = int(said["per_node"])
        if "nodes" in said and self._per_node:
            self.world_size = min(self._per_node * int(said["nodes"]), MAX_RANKS) or None
        if "job" in said:
            self._job_id = said["job"].decode()
        if "rank" in said and int(said["rank"]) < (self.world_size or MAX_RANKS):
            host = said.get("host") or (line[plan.host] if plan.host else b"")
            self.greet(int(said["rank"]), host.decode("latin-1") or None)
        if plan.loss:
            return
        if "total" in said and not plan.count:
            self._stated_total = number(said["total"])
        self._context.resumes += "resume" in said
        self._context.launches += (
            bool(said.keys() & {"resume", "rank", "world"} and not plan.count) or "resume" in said
        )
        false = self._lessons.false_endings
        trusted = len(false) < _MAX_FALSE_CLAIMS and line_number > max(false, default=0)
        if "finished" in said and trusted and not math.isnan(step):
            self._ending = line_number, step
        self._settle()

    def count_to(self, total: float | None, takes_stated_total: bool) -> None:
        """Take the total that the counter gives, or else, if it counts the same, the one from start-up."""
        self._counter_total, self._takes_stated_total = total, takes_stated_total
        self._settle()

    def _settle(self) -> None:
        false = self._lessons.false_totals
        for total in (self._counter_total, self._stated_total if self._takes_stated_total else None):
            if total and 0 < total < MAX_COUNT and total not in false and len(false) < _MAX_FALSE_CLAIMS:
                self._total = total
                break
        self.limit = min(self._total or math.inf, self._ending[1] if self._ending else math.inf)

    def go_on(self, line_number: int, step: float) -> None:
        """Training went past `limit`, or began anew: take back what the log had claimed."""
        if self._total and step > self._total:
            self._lessons.false_totals.add(self._total)
            raise Relearned
        if self._ending:
            self._lessons.false_endings.append(line_number)
            raise Relearned

    def flush(self) -> list[Event]:
        events, self._greetings = self._greetings, []
        if self.step_unit or self._hosts:
            facts = Facts(
                format=self.format,
                world_size=self.world_size,
                total_steps=int(self._total) if self._total else None,
                job_id=self._job_id,
                step_unit=self.step_unit,
                outcome="finished" if self._ending else None,
            )
            if facts != self._told:
                self._told = facts
                events.append(facts)
        return events
