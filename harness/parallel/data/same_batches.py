"""Makes sure that a script with no DataLoader gives each rank batches of its own."""

from collections.abc import Callable

from torch import Tensor

from harness.context import RankContext
from harness.errors import Refusal, notify
from harness.observe.hooks import Backward
from harness.parallel import guesses
from harness.parallel.data import batches
from harness.parallel.deferred import DeferredChecks
from harness.parallel.gpu import graphs
from harness.parallel.private_group import PrivateGroup
from harness.parallel.seeds import Seeds

# Counted in steps whose batches were equal on all ranks. The first is drawn before the ranks are reseeded,
# and a script that prefetches has drawn the second too.
RESEED_OWN_GENERATORS_AT = 3
REFUSE_AT = 6
# The warm-up for a CUDA graph repeats a placeholder batch on a side stream. PyTorch advises up to 11 steps.
REFUSE_ON_SIDE_STREAM_AT = 32


class SameBatchCheck:
    """Compares the ranks' batches once a step until they differ. It reseeds them, and at last refuses."""

    def __init__(
        self, context: RankContext, group: PrivateGroup, seeds: Seeds, checks: DeferredChecks
    ) -> None:
        self._context, self._group, self._seeds, self._checks = context, group, seeds, checks
        self._steps = self._equal_steps = 0
        self._checked_step: int | None = None
        # The batches have differed or come from a loader, or the user has been warned that they are equal.
        self._is_settled = False
        # Of the script's own generators at the first step, if its batches were equal.
        self._generator_states: dict[int, bytes] | None = None
        # What the last captured CUDA graph reads its batch from. None before any capture.
        self._static_inputs: list[Tensor] | None = None

    def check(self, backward: Backward) -> None:
        step = self._context.recorder.progress.steps_this_attempt
        if self._context.loop.loaders.current:
            # Any steps before the loader's were a warm-up.
            self._is_settled |= self._steps > 0
            return
        if step == self._checked_step:
            return
        self._checked_step = step
        self._steps += 1
        if not self._is_settled:
            is_warm_up = graphs.is_on_side_stream()
            if self._context.config.split_batch and not is_warm_up:
                raise Refusal(
                    f"--split-batch cuts a DataLoader's batches, and {guesses.script_line()} reads from "
                    "none. Leave that option out, and divide the script's batch size by the number of ranks."
                )
            limit = REFUSE_ON_SIDE_STREAM_AT if is_warm_up else REFUSE_AT
            self._compare(backward.inputs, backward.logged_loss, lambda: self._refuse_at(limit))
        self._reseed()

    def note_capture(self, backward: Backward) -> None:
        """The steps so far were a warm-up, so the comparison starts again with the replays."""
        self._static_inputs = [tensor.detach() for tensor in backward.inputs]
        self._equal_steps, self._is_settled = 0, not self._static_inputs

    def check_replay(self) -> None:
        if self._static_inputs and not (self._context.loop.loaders.current or self._is_settled):
            self._compare(self._static_inputs, None, self._warn_of_replays)

    def finish(self) -> None:
        if not self._is_settled:
            self._refuse_at(RESEED_OWN_GENERATORS_AT)

    def _compare(
        self, inputs: list[Tensor], loss: Tensor | float | None, if_equal: Callable[[], None]
    ) -> None:
        """Either can show equal batches: dropout varies the loss of equal inputs, which may be unseen."""
        samples = [
            part for each in inputs[: batches.SAMPLED_ENTRIES] if (part := batches.sampled(each)) is not None
        ]
        count, was_captured = len(samples), self._static_inputs is not None
        number, has_loss = None if isinstance(loss, Tensor) else loss, loss is not None

        def judge(copies: list[Tensor]) -> None:
            if self._is_settled or was_captured != (self._static_inputs is not None):
                return
            marks = [batches.fingerprint(copies[:count]), batches.fingerprint(copies[count:] or number)]
            table = self._group.all_gather([*marks, bool(count), has_loss])
            equal, known = (table == table[0]).all(dim=0)[:2], table[:, 2:].all(dim=0)
            self._is_settled = not (equal & known).any()
            if not self._is_settled:
                self._equal_steps += 1
                if_equal()

        figures = [*samples, loss] if isinstance(loss, Tensor) else samples
        self._checks.submit(figures, judge, may_wait=self._steps == 1 and not was_captured)

    def _reseed(self) -> None:
        """A GPU's later batches are judged at no fixed step, so they must not decide what is reseeded.

        There, the script's generators are reseeded if the first batches were equal and it draws from them.
        """
        if self._steps == 1 and self._equal_steps:
            self._seeds.reseed_per_rank()
            self._generator_states = self._seeds.script_generator_states() if self._group.gpus else {}
        is_due = self._steps == RESEED_OWN_GENERATORS_AT and (self._group.gpus or not self._is_settled)
        if is_due and self._generator_states is not None:
            self._seeds.reseed_script_generators(unless_still_at=self._generator_states)

    def _warn_of_replays(self) -> None:
        self._is_settled = self._equal_steps == REFUSE_AT
        if self._is_settled and self._group.rank == 0:
            notify(
                f"warning: all {self._group.size} ranks replay their CUDA graph on the same batch, so the "
                "extra ranks gain nothing. Copy a batch from a DataLoader into its input before each replay."
            )

    def _refuse_at(self, limit: int) -> None:
        if self._equal_steps >= limit and self._static_inputs is None:
            raise Refusal(
                f"all {self._group.size} ranks trained on the same batches for {self._equal_steps} steps, so "
                "the extra ranks gain nothing. Read the data through a torch DataLoader, draw each batch at "
                "random in its own step (all ranks shuffle the first epoch equally), or run with --nproc 1."
            )
