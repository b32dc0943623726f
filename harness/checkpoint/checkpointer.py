"""Restores what `harness.resume` was given, and has all ranks save it at one and the same step."""

import copy
import time
from typing import Any

import torch

from harness import rng
from harness.checkpoint import restoring, streams, workers
from harness.checkpoint.data_position import DataPosition
from harness.checkpoint.saving import Saver
from harness.checkpoint.state import Policy, State
from harness.checkpoint.state_dicts import Parts
from harness.checkpoint.votes import Left, StopVote, votes_of
from harness.context import RankContext
from harness.errors import Refusal, notify
from harness.observe.hooks import BatchSize, Epoch, Plugin
from harness.patching import before_os_exit, unless_forked
from harness.rank_config import EXIT_REQUEUE

DEFAULT_EVERY_S = 600.0
EXIT_NOT_SAVED = 1


class Checkpointer(Plugin):
    """Restores the last checkpoint when it is made, and saves the next ones between steps."""

    def __init__(self, context: RankContext, state: State, parts: dict[str, Any], policy: Policy) -> None:
        if context.signals.is_deferred:
            raise Refusal("harness.resume was called twice. Give all the parts to one call.")
        self._context, self._state, self._parts, self._policy = context, state, Parts(parts), policy
        self._progress, self._data = context.recorder.progress, DataPosition(context)
        # None until the loop's first iteration, which restores the random state.
        self._saver: Saver | None = None
        # What the checkpoint holds for this rank. After a changed number of ranks, each one's random state.
        self._own: dict[str, Any] = {"random": {}, "harness": {}}
        self._old_random: list[rng.States] = []
        if content := restoring.restore(context, self._parts, policy.folder):
            self._take_up(content)
        self._vote = StopVote(votes_of(context), state.step)
        self._seen_step, self._saved_step, self._saved_at = state.step, state.step, time.monotonic()

    def install(self) -> None:
        self._progress.step, self._progress.step_is_known = self._state.step, True
        self._state._between_steps = self._between_steps
        self._context.loop.plugins += [self._data, self]
        self._context.signals.defer()
        workers.protect_forked_children()
        before_os_exit(unless_forked(lambda code: votes_of(self._context).leave(code == 0)))

    def resumes(self, state: object) -> bool:
        return state is self._state

    def before_batch(self, epoch: Epoch) -> None:
        is_next_step = epoch.trains and self._context.loop.is_between_steps()
        if epoch in self._data.positions and (is_next_step or not self._progress.steps_this_attempt):
            self._between_steps()

    def after_step_record(self, samples: int | None, batches: list[BatchSize]) -> None:
        if self._saver is None:
            raise Refusal(
                "harness.resume cannot tell where an iteration of this loop begins, since it is not over a "
                "DataLoader. Write it as `for step in state.steps(total):`."
            )

    def _take_up(self, content: dict[str, Any]) -> None:
        ranks, place, state = content["ranks"], self._context.config.rank, self._state
        self._own = copy.deepcopy(ranks[place.rank if place.rank < len(ranks) else 0])
        if len(ranks) != place.world_size:
            self._old_random = [each["random"] for each in ranks]
            self._data.load_from_other_ranks([each["harness"].get("data") for each in ranks])
        elif "data" in self._own["harness"]:
            self._data.load_state_dict(self._own["harness"]["data"])
        state.extra.update(self._own["extra"])
        state.step, state.epoch, state._loops["turn"] = content["step"], content["epoch"], content["turn"]

    def _between_steps(self) -> None:
        """The last step is whole, scheduler and counters included, and the next has drawn nothing yet."""
        if self._saver is None:
            self._restore_random()
            self._saver = Saver(self._context, self._parts, self._policy)
        step, every = self._progress.step, self._policy.every
        is_due = every is not None and step // every > self._saved_step // every
        # A vote comes before every save, and shows whether all ranks are still there.
        is_new, self._seen_step = step != self._seen_step, step
        if not (is_new and (is_due or self._vote.is_due(step))):
            return
        is_overdue = every is None and time.monotonic() - self._saved_at >= DEFAULT_EVERY_S
        stop, is_overdue = self._vote.take(step, self._context.signals.received is not None, is_overdue)
        if stop or is_due or is_overdue:
            self._save(self._saver, step, stop)

    def _restore_random(self) -> None:
        """Only now, so that a random split draws as it did the first time."""
        random = self._own["random"]
        if self._old_random:
            random = streams.for_new_ranks(self._context, self._old_random, self._random())
        rng.restore(random)
        if "cuda" in random and torch.cuda.is_available():
            torch.cuda.set_rng_state(random["cuda"], self._gpu())
        for name in self._context.resumable.keys() & self._own["harness"].keys():
            self._context.resumable[name].load_state_dict(self._own["harness"][name])
        if self._old_random and self._context.is_parallel():
            self._context.resumable["seeds"].make_own_again()
        self._old_random = []

    def _save(self, saver: Saver, step: int, is_last: bool) -> None:
        # One rank has no use for some of it, and hands it on to a later attempt with more.
        harness = self._own["harness"] | {name: p.state_dict() for name, p in self._context.resumable.items()}
        harness["data"] = self._data.state_dict()
        own = {"random": self._random(), "extra": self._state.extra, "harness": harness}
        epoch = self._state._loops.get("epoch", max(0, self._data.epochs_begun - 1))
        header = {"step": step, "epoch": epoch, "turn": self._state._loops.get("turn", 0)}
        phase = self._progress.enter("checkpoint")
        try:
            path = saver.save(header, own)
        finally:
            self._progress.enter(phase)
            self._saved_step, self._saved_at = step, time.monotonic()
        is_first = self._context.config.rank.rank == 0
        # Once a rank has finished, rank 0 alone knows whether the job has saved. Its exit ends the others.
        if is_last and (is_first or votes_of(self._context).left is not Left.SUCCEEDED):
            code = EXIT_REQUEUE if path else EXIT_NOT_SAVED
            if is_first:
                done = f"saved step {step} to {path}" if path else f"could not save step {step}"
                notify(f"{done} after a signal; exiting with {code}")
            self._context.signals.is_obeyed = True
            raise SystemExit(code)

    def _random(self) -> rng.States:
        random = rng.capture() | {"torch": torch.get_rng_state()}
        if torch.cuda.is_initialized():
            random["cuda"] = torch.cuda.get_rng_state(self._gpu())
        return random

    def _gpu(self) -> torch.device:
        """The model's, which is not the current device in a script that names "cuda:1"."""
        modules = (part for part in self._parts.objects.values() if isinstance(part, torch.nn.Module))
        gpus = (weight.device for module in modules for weight in module.parameters() if weight.is_cuda)
        return next(gpus, torch.device("cuda"))
