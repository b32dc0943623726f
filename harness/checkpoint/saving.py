"""Writes one checkpoint from all ranks. Each learns whether that worked, and a failure changes no file."""

from pathlib import Path
from typing import Any, NamedTuple

from harness.checkpoint import files, layout, shards
from harness.checkpoint.finite import FiniteCheck
from harness.checkpoint.layout import Holding, Layout
from harness.checkpoint.state import Policy
from harness.checkpoint.state_dicts import Parts
from harness.checkpoint.votes import Left, votes_of
from harness.context import RankContext
from harness.errors import notify
from harness.observe.saved_files import log_checkpoint, reason_of
from harness.sharded import is_fsdp1, is_sharded, is_zero_redundancy

# torch reports a full disk as the latter.
WRITE_ERRORS = (OSError, RuntimeError)
RANK_ENDED = "another rank has ended, and its part of the state with it"


class Report(NamedTuple):
    """What a rank tells rank 0 before anything is written."""

    step: int
    holding: Holding
    flaw: str | None


class Saver:
    """Made when the loop begins. In the methods that write, a string is the reason for a failure."""

    def __init__(self, context: RankContext, parts: Parts, policy: Policy) -> None:
        self._context, self._parts, self._policy = context, parts, policy
        self._rank, self._votes, self._finite = context.config.rank, votes_of(context), FiniteCheck(parts)
        # As it was at the last save.
        self._layout: Layout | None = None
        self._began_alone = False

    def save(self, header: dict[str, Any], own: dict[str, Any]) -> Path | None:
        """`own` is this rank's alone. None if nothing was saved."""
        # After a rank has failed, the last checkpoint of all ranks is the better one to restart from.
        if self._votes.left is Left.FAILED or (self._votes.left and self._rank.rank > 0):
            return None
        path, self._began_alone = files.path_of(self._policy.folder, header["step"]), bool(self._votes.left)
        problem = self._write(path, header, own) if self._is_complete() else RANK_ENDED
        if self._rank.rank == 0:
            log_checkpoint(self._context.recorder, path, problem, weights=True, finite=True)
        if self._rank.rank == 0 and problem:
            files.remove_stray_shards(path.parent)
            step = header["step"]
            notify(
                f"warning: step {step} was not saved to {path.parent}; earlier checkpoints stay: {problem}"
            )
        return None if problem else path

    def _is_complete(self) -> bool:
        """Whether the ranks that are left hold all of the state."""
        if not self._votes.left:
            return True
        is_replicated = self._context.is_parallel() or self._layout is Layout.WHOLE
        return is_replicated and not any(map(is_sharded, self._parts.objects.values()))

    def _write(self, path: Path, header: dict[str, Any], own: dict[str, Any]) -> str | None:
        states = {name: self._parts.state(name) for name in self._parts.objects}
        # Weights that the harness averages, it also compares.
        is_averaged = any(plugin.is_data_parallel() for plugin in self._context.loop.plugins)
        holding = layout.holding(self._parts, states, self._rank.world_size > 1 and not is_averaged)
        report = Report(header["step"], holding, self._finite.flaw(states))
        plan = self._votes.exchange(report, lambda reports: self._plan(path, reports))
        if isinstance(plan, str):
            return plan
        self._layout = plan
        # The mark spares a restart the check, which it could make only against a newly built model.
        content = header | {"parts": shards.outline(plan, states), "finite": True}
        return self._votes.exchange(
            (files.to_bytes(own), self._write_shards(plan, path, states)),
            lambda results: self._commit(plan, path, content, results),
        )

    def _plan(self, path: Path, reports: list[Report]) -> Layout | str:
        """On rank 0."""
        if self._votes.left and not self._began_alone:
            return RANK_ENDED
        if len({report.step for report in reports}) > 1:
            return "the ranks are at different steps"
        plan = layout.layout_of([report.holding for report in reports])
        for rank, report in enumerate(reports[:1] if plan is Layout.WHOLE else reports):
            if report.flaw:
                return report.flaw + (f" on rank {rank}" if rank else "")
        for name, part in self._parts.objects.items():
            if plan is Layout.PER_RANK and (is_fsdp1(part) or is_zero_redundancy(part)):
                return f"{name} is sharded, and cannot be saved beside weights that differ between ranks"
        if plan is not Layout.WHOLE:
            try:
                files.remove_stray_shards(path.parent)
                files.shards_of(path).mkdir(parents=True, exist_ok=True)
            except OSError as error:
                return reason_of(error)
        return plan

    def _write_shards(self, plan: Layout, path: Path, states: dict[str, Any]) -> dict[str, int] | str:
        try:
            return shards.write(plan, files.shards_of(path), states, self._rank)
        except WRITE_ERRORS as error:
            return reason_of(error)

    def _commit(self, plan: Layout, path: Path, content: dict[str, Any], results: list[Any]) -> str | None:
        """On rank 0. The main file comes last, since a checkpoint counts once that file is there."""
        if self._votes.left and not self._began_alone:
            return RANK_ENDED
        if problem := next((written for _, written in results if isinstance(written, str)), None):
            return problem
        content["ranks"] = [files.from_bytes(own) for own, _ in results]
        if plan is not Layout.WHOLE:
            checksums = {name: value for _, written in results for name, value in written.items()}
            if not all((files.shards_of(path) / name).exists() for name in checksums):
                return "rank 0 cannot see the other ranks' shards. Give folder= a disk that all nodes share"
            content |= {"layout": plan.value, "shards": checksums}
        try:
            files.write(path.parent, content, self._policy.keep)
        except WRITE_ERRORS as error:
            return reason_of(error)
        return None
