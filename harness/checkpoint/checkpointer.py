"""Restores what `harness.resume` was given, and has all ranks save it at one and the same step."""

import copy
import pickle
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from harness import rng
from harness.checkpoint import files, workers
from harness.checkpoint.data_position import DataPosition
from harness.checkpoint.state import State
from harness.context import RankContext
from harness.errors import EXIT_REQUEUE, Refusal, notify
from harness.observe.hooks import BatchSize, Epoch, Plugin
from harness.observe.saves import log_checkpoint
from harness.sharded import is_sharded
from harness.store.group import StoreGroup

DEFAULT_EVERY_S = 600.0
# Ranks ask each other about signals this often, so that short steps do not pay for it each time.
VOTE_EVERY_S = 0.5
# And at least this often, since steps can turn slow.
MAX_STEPS_BETWEEN_VOTES = 20


@dataclass(frozen=True)
class _Moment:
    """A step, and when it was reached."""

    step: int
    time: float = field(default_factory=time.monotonic)


class Checkpointer(Plugin):
    """Restores when it is made. Then, between steps, the ranks vote on saving and on stopping."""

    def __init__(
        self,
        context: RankContext,
        state: State,
        parts: dict[str, Any],
        folder: Path,
        every: int | None,
        keep: int,
    ) -> None:
        if context.signals.is_deferred:
            raise Refusal("harness.resume was called twice. Give all the parts to one call.")
        if sharded := [name for name, part in parts.items() if is_sharded(part)]:
            raise Refusal(
                f"harness.resume saves rank 0's copy, but {sharded[0]} is sharded over the ranks. "
                "Save it with torch.distributed.checkpoint or the framework's own checkpoints."
            )
        self._context, self._progress, self._state, self._parts = (
            context,
            context.recorder.progress,
            state,
            parts,
        )
        self._folder, self._every, self._keep = folder, every, keep
        rank, store = context.config.rank, dist.PrefixStore("resume", context.store)
        self._group = StoreGroup(store, rank.rank, rank.world_size, files.to_bytes, files.from_bytes)
        self._votes = replace(self._group, dumps=pickle.dumps, loads=pickle.loads)  # Far quicker.
        self._data = DataPosition(context)
        # What the checkpoint holds for this rank, until the loop begins.
        self._saved: dict[str, Any] = {"random": {}, "harness": {}}
        self._is_in_loop = False
        self._restore()
        self._seen_step = state.step
        self._last_save = self._last_vote = _Moment(state.step)
        self._next_vote_step, self._vote_count = state.step, 0

    def install(self) -> None:
        self._progress.step, self._progress.step_is_known = self._state.step, True
        self._state._between_steps = self._between_steps
        self._context.loop.plugins += [self._data, self]
        self._context.signals.defer()
        workers.protect_forked_children()

    def resumes(self, state: object) -> bool:
        return state is self._state

    def before_batch(self, epoch: Epoch) -> None:
        is_next_step = epoch.trains and self._context.loop.is_between_steps()
        if epoch in self._data.positions and (is_next_step or not self._progress.steps_this_attempt):
            self._between_steps()

    def after_step_record(self, samples: int | None, batches: list[BatchSize]) -> None:
        if not self._is_in_loop:
            raise Refusal(
                "harness.resume cannot tell where an iteration of this loop begins, since it is not over a "
                "DataLoader. Write it as `for step in state.steps(total):`."
            )

    def _between_steps(self) -> None:
        """The last step is whole, scheduler and counters included, and the next has drawn nothing yet."""
        if not self._is_in_loop:
            self._begin_loop()
        step = self._progress.step
        if step == self._seen_step:
            return
        self._seen_step = step
        stop, is_due = self._vote_on_stop(step) if step >= self._next_vote_step else (False, False)
        if self._every:
            is_due = step // self._every > self._last_save.step // self._every
        if stop or is_due:
            self._save(step, stop)
        if stop:
            raise SystemExit(EXIT_REQUEUE)

    def _begin_loop(self) -> None:
        """The random state is restored only now, so that a random split draws as it did the first time."""
        self._is_in_loop, random = True, self._saved["random"]
        rng.restore(random)
        if "cuda" in random and torch.cuda.is_available():
            torch.cuda.set_rng_state(random["cuda"])
        for name in self._context.resumable.keys() & self._saved["harness"].keys():
            self._context.resumable[name].load_state_dict(self._saved["harness"][name])

    def _vote_on_stop(self, step: int) -> tuple[bool, bool]:
        """Whether any rank has had a signal, and whether it is time to save. The last to arrive decides."""
        now, last = _Moment(step), self._last_vote

        def decide(signalled: int) -> tuple[bool, bool, int]:
            steps_per_s = (step - last.step) / max(now.time - last.time, 1e-6)
            gap = min(int(steps_per_s * VOTE_EVERY_S), MAX_STEPS_BETWEEN_VOTES)
            return signalled > 0, now.time - self._last_save.time >= DEFAULT_EVERY_S, gap

        self._vote_count += 1
        is_signalled = self._context.signals.received is not None
        stop, is_due, gap = self._votes.all_reduce(f"vote/{self._vote_count}", is_signalled, decide)
        self._last_vote, self._next_vote_step = now, step + gap
        return stop, is_due

    def _save(self, step: int, is_last: bool) -> None:
        phase, self._progress.phase = self._progress.phase, "checkpoint"
        random = rng.capture() | {"torch": torch.get_rng_state()}
        if torch.cuda.is_initialized():
            random["cuda"] = torch.cuda.get_rng_state()
        harness = {name: part.state_dict() for name, part in self._context.resumable.items()}
        harness["data"] = self._data.state_dict()
        ranks = self._group.gather(
            str(step), {"random": random, "extra": self._state.extra, "harness": harness}
        )
        if self._group.rank == 0:
            self._write(step, ranks, is_last)
        if is_last:
            self._group.broadcast("saved", None)  # No rank exits before the file is whole.
        self._progress.phase, self._last_save = phase, _Moment(step)

    def _write(self, step: int, ranks: list[Any], is_last: bool) -> None:
        content = {
            "step": step,
            "epoch": self._state._loops.get("epoch", max(0, self._data.epochs_begun - 1)),
            "turn": self._state._loops.get("turn", 0),
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
            "ranks": ranks,
        }
        try:
            path = files.write(self._folder, content, self._keep)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as the latter.
            notify(f"warning: step {step} was not saved to {self._folder}; earlier checkpoints stay: {error}")
            return
        log_checkpoint(self._context.recorder, path)
        if is_last:
            notify(f"saved step {step} to {path} after a signal; exiting with {EXIT_REQUEUE}")

    def _restore(self) -> None:
        newest = files.newest_readable(self._folder) if self._group.rank == 0 else None
        if not (name := self._group.broadcast("from", newest.name if newest else "")):
            return
        path = self._folder / name
        if not path.exists():
            raise Refusal(
                f"rank {self._group.rank} cannot see {path}. Give folder= a disk that all nodes share."
            )
        content = files.read(path)
        if len(content["ranks"]) != self._group.size:
            raise Refusal(
                f"{path} was saved by {len(content['ranks'])} ranks and this job has {self._group.size}, so "
                "the position in the data is lost. Run on as many as before, or use another --name."
            )
        if content["parts"].keys() != self._parts.keys():
            raise Refusal(
                f"{path} holds {', '.join(content['parts'])}, but harness.resume was given "
                f"{', '.join(self._parts)}. Give it the same, or start a run with another --name."
            )
        for name, part in self._parts.items():
            # A module copies the values. Anything else might keep them, still mapped to a file that will go.
            saved = content["parts"][name]
            part.load_state_dict(saved if isinstance(part, torch.nn.Module) else copy.deepcopy(saved))
        own = self._saved = copy.deepcopy(content["ranks"][self._group.rank])
        if "data" in own["harness"]:
            self._data.load_state_dict(own["harness"]["data"])
        state = self._state
        state.extra.update(own["extra"])
        state.step, state.epoch, state._loops["turn"] = content["step"], content["epoch"], content["turn"]
        if self._group.rank == 0:
            notify(f"resuming from step {state.step} ({path})")
