"""Restores what `harness.resume` was given, and has all ranks save it at one and the same step."""

import copy
import time
from enum import Enum, auto
from typing import Any

import torch
import torch.distributed as dist

from harness import rng
from harness.checkpoint import files, workers
from harness.checkpoint.data_position import DataPosition
from harness.checkpoint.state import Policy, State
from harness.checkpoint.votes import StopVote
from harness.context import RankContext
from harness.errors import Refusal, notify
from harness.observe.hooks import BatchSize, Epoch, Plugin
from harness.observe.saves import log_checkpoint
from harness.rank_config import EXIT_REQUEUE
from harness.sharded import is_sharded
from harness.store.group import StoreGroup

DEFAULT_EVERY_S = 600.0


class Stage(Enum):
    """`harness.resume` restores the parts, and the loop's first iteration restores the random state."""

    BEFORE_LOOP = auto()
    IN_LOOP = auto()


class Checkpointer(Plugin):
    """Restores the last checkpoint when it is made, and saves the next ones between steps."""

    def __init__(self, context: RankContext, state: State, parts: dict[str, Any], policy: Policy) -> None:
        if context.signals.is_deferred:
            raise Refusal("harness.resume was called twice. Give all the parts to one call.")
        if sharded := [name for name, part in parts.items() if is_sharded(part)]:
            raise Refusal(
                f"harness.resume saves rank 0's copy, but {sharded[0]} is sharded over the ranks. "
                "Save it with torch.distributed.checkpoint or the framework's own checkpoints."
            )
        self._context, self._state, self._parts, self._policy = context, state, parts, policy
        self._progress, self._data = context.recorder.progress, DataPosition(context)
        rank, store = context.config.rank, dist.PrefixStore("resume", context.store)
        self._group = StoreGroup(store, rank.rank, rank.world_size, files.to_bytes, files.from_bytes)
        self._stage = Stage.BEFORE_LOOP
        # What the checkpoint holds for this rank.
        self._own = self._restore() or {"random": {}, "harness": {}}
        self._vote = StopVote(self._group, state.step)
        self._seen_step, self._saved_step, self._saved_at = state.step, state.step, time.monotonic()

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
        if self._stage is Stage.BEFORE_LOOP:
            raise Refusal(
                "harness.resume cannot tell where an iteration of this loop begins, since it is not over a "
                "DataLoader. Write it as `for step in state.steps(total):`."
            )

    def _between_steps(self) -> None:
        """The last step is whole, scheduler and counters included, and the next has drawn nothing yet."""
        if self._stage is Stage.BEFORE_LOOP:
            self._begin_loop()
        step = self._progress.step
        if step == self._seen_step:
            return
        self._seen_step = step
        is_overdue = time.monotonic() - self._saved_at >= DEFAULT_EVERY_S
        stop, is_due = self._vote.take(step, self._context.signals.received is not None, is_overdue)
        if every := self._policy.every:
            is_due = step // every > self._saved_step // every
        if stop or is_due:
            self._save(step, stop)
        if stop:
            raise SystemExit(EXIT_REQUEUE)

    def _begin_loop(self) -> None:
        """The random state is restored only now, so that a random split draws as it did the first time."""
        self._stage, random = Stage.IN_LOOP, self._own["random"]
        rng.restore(random)
        if "cuda" in random and torch.cuda.is_available():
            torch.cuda.set_rng_state(random["cuda"], self._gpu())
        for name in self._context.resumable.keys() & self._own["harness"].keys():
            self._context.resumable[name].load_state_dict(self._own["harness"][name])

    def _save(self, step: int, is_last: bool) -> None:
        phase, self._progress.phase = self._progress.phase, "checkpoint"
        random = rng.capture() | {"torch": torch.get_rng_state()}
        if torch.cuda.is_initialized():
            random["cuda"] = torch.cuda.get_rng_state(self._gpu())
        harness = {name: part.state_dict() for name, part in self._context.resumable.items()}
        harness["data"] = self._data.state_dict()
        own = {"random": random, "extra": self._state.extra, "harness": harness}
        ranks = self._group.gather(f"state/{step}", own)
        if self._group.rank == 0:
            self._write(step, ranks, is_last)
        if is_last:
            self._group.broadcast("saved", None)  # No rank exits before the file is whole.
        self._progress.phase, self._saved_step, self._saved_at = phase, step, time.monotonic()

    def _gpu(self) -> torch.device:
        """The model's, which is not the current device in a script that names "cuda:1"."""
        modules = (part for part in self._parts.values() if isinstance(part, torch.nn.Module))
        gpus = (weight.device for module in modules for weight in module.parameters() if weight.is_cuda)
        return next(gpus, torch.device("cuda"))

    def _write(self, step: int, ranks: list[Any], is_last: bool) -> None:
        folder = self._policy.folder
        content = {
            "step": step,
            "epoch": self._state._loops.get("epoch", max(0, self._data.epochs_begun - 1)),
            "turn": self._state._loops.get("turn", 0),
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
            "ranks": ranks,
        }
        try:
            path = files.write(folder, content, self._policy.keep)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as the latter.
            notify(f"warning: step {step} was not saved to {folder}; earlier checkpoints stay: {error}")
            return
        log_checkpoint(self._context.recorder, path)
        if is_last:
            notify(f"saved step {step} to {path} after a signal; exiting with {EXIT_REQUEUE}")

    def _restore(self) -> Any:
        rank, size = self._group.rank, self._group.size
        newest = files.newest_readable(self._policy.folder) if rank == 0 else None
        if not (name := self._group.broadcast("from", newest.name if newest else "")):
            return None
        path = self._policy.folder / name
        if not path.exists():
            raise Refusal(f"rank {rank} cannot see {path}. Give folder= a disk that all nodes share.")
        content = files.read(path)
        if len(content["ranks"]) != size:
            raise Refusal(
                f"{path} was saved by {len(content['ranks'])} ranks and this job has {size}, so "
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
        own = copy.deepcopy(content["ranks"][rank])
        if "data" in own["harness"]:
            self._data.load_state_dict(own["harness"]["data"])
        state = self._state
        state.extra.update(own["extra"])
        state.step, state.epoch, state._loops["turn"] = content["step"], content["epoch"], content["turn"]
        if rank == 0:
            notify(f"resuming from step {state.step} ({path})")
        return own
