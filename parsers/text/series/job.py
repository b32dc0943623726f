"""Gathers what a text log says of the whole job, and of the ranks that printed it."""

import math

from parsers.events import MAX_RANKS, Event, Facts, Outcome, RankSeen, StepUnit
from parsers.text.line.plans import LinePlan
from parsers.text.series.state import MAX_COUNT, LogLine, NeedsReparse, ReaderState, to_number

# After this many false totals or endings, a file's totals or endings are no longer believed.
_MAX_FALSE_CLAIMS = 3
# The last logged step may fall this far short of the total.
_NEAR_TOTAL = 0.9
# A higher number in torchrun's tag is not taken as a sign of the node's size.
_MAX_RANKS_PER_NODE = 64


class JobTracker:
    """Holds facts back until a step or a rank is seen, since a settings file states totals too."""

    def __init__(self, state: ReaderState, general_format: str) -> None:
        self._state, self._learned, self._general_format = state, state.learned, general_format
        self.format_name: str | None = None
        self.step_unit: StepUnit | None = None
        self.world_size: int | None = None
        self._per_node: int | None = None
        self._job_id: str | None = None
        # The total in force is the counter's own, or else the one from start-up if the counter counts steps.
        self._total: float | None = None
        self._counter_total: float | None = None
        self._stated_total: float | None = None
        self._counts_steps = False
        self._stated_epochs: int | None = None
        # The counter's total may be one epoch's; and the counter is known to run through the whole job.
        self._doubtful = self._whole_job = False
        self._outcome: Outcome = "finished"
        # The step at which the log announced its end, and the step past which that or the total is false.
        self._finished_at = self.limit = math.inf
        self._hosts: dict[int, str | None] = {}
        self._events: list[Event] = []
        self._reported = Facts()

    def rank_of(self, plan: LinePlan, text: bytes) -> int | None:
        """The global rank that printed a line, or None for a line without rank marks."""
        if not (mark := plan.rank or plan.task or plan.local_rank):
            return None
        rank = to_number(text[mark])
        if not plan.rank and plan.task and plan.local_rank:
            local = int(text[plan.local_rank])
            if self._learned.ranks_per_node <= local < _MAX_RANKS_PER_NODE:
                self._learned.ranks_per_node = local + 1
                raise NeedsReparse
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
        if line.plan.host and line.rank is not None:
            self._note_rank(line.rank, line.text[line.plan.host])

    def note_statements(self, plan: LinePlan, text: bytes, step: float) -> None:
        said = {name: text[where] for name, where in plan.statements.items()}
        if "world" in said and 0 < int(said["world"]) <= MAX_RANKS:
            self.world_size = int(said["world"])
        if "per_node" in said:
            self._per_node = int(said["per_node"])
        if "nodes" in said and self._per_node:
            self.world_size = min(self._per_node * int(said["nodes"]), MAX_RANKS) or None
        if "job" in said:
            self._job_id = said["job"].decode()
        if "rank" in said and int(said["rank"]) < (self.world_size or MAX_RANKS):
            self._note_rank(int(said["rank"]), said.get("host") or (text[plan.host] if plan.host else b""))
        if plan.loss:
            return
        if "total" in said and not plan.count:
            self._stated_total = to_number(said["total"])
        if "epochs" in said and not plan.count:
            self._stated_epochs = int(said["epochs"])
        self._state.resumes += "resume" in said
        self._state.launches += "resume" in said or (("rank" in said or "world" in said) and not plan.count)
        false = self._learned.false_endings
        trusted = len(false) < _MAX_FALSE_CLAIMS and self._state.line_number > max(false, default=0)
        if trusted and not math.isnan(step) and ("stopped" in said or self._is_the_finish(said, step)):
            if "stopped" in said or self._finished_at == math.inf:
                self._outcome = "stopped" if "stopped" in said else "finished"
            self._finished_at = step
        self._update_limit()

    def _is_the_finish(self, said: dict[str, bytes], step: float) -> bool:
        epoch, epochs = self._state.epoch, self._state.epochs or self._stated_epochs
        if "finished" in said:
            # Some programs say so after each epoch. One that stops early has had more than the first.
            is_first_of_many = epoch is not None and epoch <= 1 and (epochs or 0) > epoch + 1
            return not is_first_of_many or (step == self._total and not self._total_is_doubtful())
        # A bare `Done` ends the job only straight after a reading, and close to any end that is known.
        in_last_epoch = epoch is None or (epochs and epoch >= epochs - 1)
        is_near = in_last_epoch and step >= _NEAR_TOTAL * (self._total or 0)
        return bool("closing" in said and not self._state.gap and is_near)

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
        if self._finished_at < math.inf:
            self._learned.false_endings.append(self._state.line_number)
            raise NeedsReparse

    def flush(self) -> list[Event]:
        events, self._events = self._events, []
        facts = Facts(
            format=self.format_name,
            world_size=self.world_size,
            total_steps=int(self._total) if self._total else None,
            total_is_doubtful=self._total_is_doubtful() if self._total else None,
            job_id=self._job_id,
            step_unit=self.step_unit,
            outcome=self._outcome if self._finished_at < math.inf else None,
        )
        if (self.step_unit or self._hosts) and facts != self._reported:
            self._reported = facts
            events.append(facts)
        return events

    def _total_is_doubtful(self) -> bool:
        if self._total == self._stated_total or self._stated_epochs == 1:
            return False
        counts_batches = not self._counts_steps and not self._whole_job and not self._state.epochs
        return self._doubtful or (counts_batches and bool(self._stated_epochs))

    def _note_rank(self, rank: int, printed_host: bytes) -> None:
        host = printed_host.decode("latin-1") or None
        if rank not in self._hosts or (host and host != self._hosts[rank]):
            self._hosts[rank] = host
            self._events.append(RankSeen(rank, host))

    def _update_limit(self) -> None:
        false = self._learned.false_totals
        for total in (self._counter_total, self._stated_total if self._counts_steps else None):
            if total and 0 < total < MAX_COUNT and total not in false and len(false) < _MAX_FALSE_CLAIMS:
                self._total = total
                break
        self.limit = min(self._total or math.inf, self._finished_at)
