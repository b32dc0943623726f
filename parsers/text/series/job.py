"""Gathers what a text log says of the whole job, and of the ranks that printed it."""

import math

from parsers.checkpoint_step import step_named
from parsers.events import MAX_RANKS, Event, Facts, Notice, RankSeen, StepUnit
from parsers.text.line.plans import LinePlan
from parsers.text.series.ending import EndingTracker, Progress
from parsers.text.series.parts import Parts
from parsers.text.series.state import (
    MAX_COUNT,
    MAX_FALSE_CLAIMS,
    LogLine,
    NeedsReparse,
    ReaderState,
    to_number,
)
from parsers.text.series.world import WorldSize

# A higher number in torchrun's tag is not taken as a sign of the node's size.
_MAX_RANKS_PER_NODE = 64
_NODES_GUESSED = "gives only local ranks, so its nodes are numbered in the order in which they first print"


class JobTracker:
    """Holds facts back until a step or a rank is seen, since a settings file states totals too."""

    def __init__(self, state: ReaderState, general_format: str) -> None:
        self._state, self._learned, self._general_format = state, state.learned, general_format
        self.format_name: str | None = None
        self.step_unit: StepUnit | None = None
        self.world = WorldSize(state.learned)
        # The nodes that torchrun's tags name, with their numbers.
        self._nodes: dict[bytes, int] = {}
        self._job_id: str | None = None
        # The total in force is the counter's own, or else the one from start-up if the counter counts steps.
        self._total: float | None = None
        self._counter_total: float | None = None
        self._stated_total: float | None = None
        self._counts_steps = False
        self._stated_epochs: int | None = None
        self._epochs_disagree = False
        # The counter's total may be one epoch's; and the counter is known to run through the whole job.
        self._doubtful = self._whole_job = False
        self._parts = Parts()
        self.endings = EndingTracker(state)
        # The step past which the total or the ending is false.
        self.limit = math.inf
        self._hosts: dict[int, str | None] = {}
        self._events: list[Event] = []
        self._reported = Facts()

    def rank_of(self, plan: LinePlan, text: bytes) -> int | None:
        """The global rank that printed a line, or None for a line without rank marks."""
        if not (mark := plan.rank or plan.task or plan.local_rank):
            return None
        rank = to_number(text[mark])
        if not plan.rank and plan.local_rank and (plan.task or plan.node):
            local = int(text[plan.local_rank])
            if self._learned.ranks_per_node <= local < _MAX_RANKS_PER_NODE:
                self._learned.ranks_per_node = local + 1
                raise NeedsReparse
            if plan.node and not plan.task:
                rank = self._number_of(text[plan.node])
            rank = rank * self._learned.ranks_per_node + local
        return int(rank) if 0 <= rank < MAX_RANKS else None

    def note_loss_line(self, line: LogLine) -> None:
        """A line of the loss series names the file's format, and may give its rank's host."""
        layout = line.plan.layout
        if line.heading and not layout.format:
            layout = line.heading.plan.layout
        if layout.from_pattern:
            self.format_name = "pattern"
        elif layout.format:
            self.format_name = layout.format.name
        elif layout.table:
            self.format_name = "csv" if layout.table.is_csv else "table"
        else:
            self.format_name = self._general_format
        if (host := line.plan.host or line.plan.node) and line.rank is not None:
            self._note_rank(line.rank, line.text[host])

    def note_statements(self, plan: LinePlan, text: bytes, step: float, readings: int) -> None:
        said = {name: text[where] for name, where in plan.statements.items()}
        self.world.note(said, readings)
        if "part" in said:
            self._parts.note(int(said["part"]), int(said.get("parts", 0)), readings)
        if "job" in said:
            self._job_id = said["job"].decode()
        if "rank" in said and int(said["rank"]) < (self.world.stated or MAX_RANKS):
            self._note_rank(int(said["rank"]), said.get("host") or (text[plan.host] if plan.host else b""))
        if plan.loss:
            return
        if "total" in said and not plan.count:
            self._stated_total = to_number(said["total"])
        if "epochs" in said and not plan.count:
            self._epochs_disagree |= self._stated_epochs not in (None, int(said["epochs"]))
            self._stated_epochs = int(said["epochs"])
        self._state.resumes += "resume" in said
        self._state.launches += "resume" in said or (("rank" in said or "world" in said) and not plan.count)
        if "resume" in said:
            named = step_named(text.decode(errors="replace"))
            self._state.resumes_at = named or self._state.resumes_at
            # A requeued job has other nodes.
            self._nodes.clear()
        epochs = self._state.epochs or self._stated_epochs
        doubtful, parts_remain = self._total_is_doubtful(readings), self._parts.remain(readings)
        self.endings.note(said, text, Progress(step, self._total, doubtful, epochs, parts_remain))
        self._update_limit()

    @property
    def planned_epochs(self) -> float | None:
        """The number beside the epoch's counter, or else the settings' if they give only one."""
        return self._state.epochs or (None if self._epochs_disagree else self._stated_epochs)

    def note_last_epoch(self, text: bytes, step: float, readings: int) -> None:
        """The line is a result of the last epoch, whose batches are all done."""
        if step != self._total:
            at = Progress(step, self._total, False, self.planned_epochs, self._parts.may_remain(readings))
            self.endings.note({"finished": text}, text, at)
            self._update_limit()

    def note_first_loss(self, line: LogLine, step: float) -> None:
        self.endings.note_first_loss(line, step)
        self._update_limit()

    def is_stated_total(self, total: float | None) -> bool:
        return total == self._stated_total

    def state_total(self, total: float) -> None:
        """Take a total that stands apart from the counter."""
        self._stated_total = total
        self._update_limit()

    def set_counter_total(
        self, total: float | None, counts_steps: bool, doubtful: bool, whole_job: bool
    ) -> None:
        self._counter_total, self._counts_steps = total, counts_steps
        self._doubtful, self._whole_job = doubtful, whole_job
        self._update_limit()

    def retract_limit(self, step: float) -> None:
        """Training went past `limit`, or began anew: reparse without the total or ending that was false."""
        if self._total and step > self._total:
            self._learned.false_totals.add(self._total)
            raise NeedsReparse
        self.endings.withdraw()

    def flush(self, readings: int, in_percent: set[str]) -> list[Event]:
        events, self._events = self._events, []
        ending = self.endings.ending
        # A finished job with as many numbered readings as its bar has steps logged every step.
        logs_every_step = self.step_unit == "reading" and self._whole_job and self.endings.step == self._total
        facts = Facts(
            format=self.format_name,
            world_size=self.world.size,
            total_steps=int(self._total) if self._total else None,
            total_is_doubtful=self._total_is_doubtful(readings) if self._total else None,
            job_id=self._job_id,
            step_unit="step" if logs_every_step else self.step_unit,
            outcome=ending.outcome if ending else None,
            outcome_line=ending.line if ending else None,
            outcome_text=ending.text if ending else None,
            outcome_is_planned=ending.planned if ending else None,
            in_percent=frozenset(in_percent) or None,
        )
        if (self.step_unit or self._hosts) and facts != self._reported:
            self._reported = facts
            events.append(facts)
        return events

    def _total_is_doubtful(self, readings: int) -> bool:
        if self._parts.may_remain(readings):
            return True
        if self._total == self._stated_total or self._stated_epochs == 1:
            return False
        return self._doubtful or bool(self._stated_epochs and not self._whole_job and not self._state.epochs)

    def _number_of(self, node: bytes) -> int:
        if node not in self._nodes and len(self._nodes) == 1:
            self._events.append(Notice(_NODES_GUESSED))
        return self._nodes.setdefault(node, len(self._nodes))

    def _note_rank(self, rank: int, printed_host: bytes) -> None:
        host = printed_host.decode("latin-1") or None
        if rank not in self._hosts or (host and host != self._hosts[rank]):
            self._hosts[rank] = host
            self._events.append(RankSeen(rank, host))

    def _update_limit(self) -> None:
        false = self._learned.false_totals
        for total in (self._counter_total, self._stated_total if self._counts_steps else None):
            if total and 0 < total < MAX_COUNT and total not in false and len(false) < MAX_FALSE_CLAIMS:
                self._total = total
                break
        self.limit = min(self._total or math.inf, self.endings.step)
