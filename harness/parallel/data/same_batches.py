"""Checks, again and again, that the ranks train on different batches."""

from functools import partial

from torch import Tensor

from harness.context import RankContext
from harness.errors import Refusal
from harness.observe.gpu import streams
from harness.observe.hooks import Backward
from harness.parallel import caller, fingerprints, guesses
from harness.parallel.deferred import DeferredChecks, is_due
from harness.parallel.private_group import PrivateGroup

# Steps in a row with equal batches. The first two or three are drawn before the ranks are reseeded.
REFUSE_AT = 6
# The warm-up for a CUDA graph repeats a placeholder batch on a side stream. PyTorch advises up to 11 steps.
REFUSE_ON_SIDE_STREAM_AT = 32
# Of the model's inputs, and of the script's variables.
MAX_TENSORS = 16


class SameBatchCheck:
    """A comparison begins at steps 1, 2, 4 and so on, and goes on for as long as the batches may be equal."""

    def __init__(
        self, context: RankContext, group: PrivateGroup, checks: DeferredChecks, source: guesses.Source
    ) -> None:
        self._context, self._group, self._checks, self._source = context, group, checks, source
        self.steps = self._equal_steps = 0
        self.began_equal = self._has_differed = self._is_allowed = self._has_moved = False
        # The step at which the comparison began, the last marks that all ranks had, and rank 0's inputs.
        self._began: int | None = None
        self._shared: set[float] = set()
        self._inputs: list[float] | None = None
        # What the last captured CUDA graph reads its batch from.
        self._static_inputs: list[Tensor] = []

    @property
    def are_equal_and_moving(self) -> bool:
        return self._began is not None and self._has_moved

    def restart(self) -> None:
        """For a new model."""
        self.steps, self._began = 0, None

    def check(self, backward: Backward, weights: list[Tensor], has_loader: bool, is_known: bool) -> None:
        """Once a step. `is_known` if the user has asked for, or been told of, this batch being equal."""
        if not self._is_due():
            return
        inputs, variables = backward.inputs[:MAX_TENSORS], []
        if inputs and inputs[0].ndim and not has_loader:
            # Noise makes the inputs differ, but the clean batch is still in one of the script's variables.
            shapes, rows = {weight.shape for weight in weights}, inputs[0].shape[:1]
            plain = (v for _, v in caller.variables() if type(v) is Tensor and not v.requires_grad)
            variables = [v for v in plain if v.shape[:1] == rows and v.shape not in shapes][:MAX_TENSORS]
        limit = REFUSE_ON_SIDE_STREAM_AT if streams.is_on_side_stream() else REFUSE_AT
        self._submit(inputs, variables, backward.logged_loss, [is_known, has_loader], limit)

    def note_capture(self, backward: Backward) -> None:
        """The steps so far were a warm-up, so the comparison starts again with the replays."""
        self._static_inputs = [tensor.detach() for tensor in backward.inputs[:MAX_TENSORS]]
        self.steps, self._began = 1, None

    def check_replay(self) -> None:
        if self._is_due():
            self._submit(self._static_inputs, [], None, [False, True], REFUSE_AT)

    def finish(self) -> None:
        if self._began is not None and self._equal_steps > REFUSE_AT // 2:
            self._report(has_loader=False)

    def _is_due(self) -> bool:
        self.steps += 1
        if self._began is None and is_due(self.steps):
            self._began, self._equal_steps, self._has_moved = self.steps, 0, False
            self._shared, self._inputs = set(), None
        return self._began is not None and not self._is_allowed

    def _submit(
        self,
        inputs: list[Tensor],
        variables: list[Tensor],
        loss: Tensor | float | None,
        flags: list[bool],
        limit: int,
    ) -> None:
        groups = [
            [p for t in group if (p := fingerprints.sampled(t)) is not None] for group in (inputs, variables)
        ]
        losses = [] if loss is None else [loss if isinstance(loss, Tensor) else Tensor([loss])]
        judge = partial(self._judge, self._began, len(groups[0]), len(groups[1]), flags, limit)
        self._checks.submit(
            [*groups[0], *groups[1], *losses],
            judge,
            may_wait=self._context.recorder.progress.steps_this_attempt == 0,
        )

    def _judge(
        self, began: int | None, inputs: int, others: int, flags: list[bool], limit: int, copies: list[Tensor]
    ) -> None:
        if began != self._began:
            return
        # A tensor of one value, such as a batch of the step's number, is no data.
        marks = [fingerprints.fingerprint(c) if (c != c[:1]).any() else 0 for c in copies[: inputs + others]]
        own = [
            *flags,
            inputs and fingerprints.fingerprint(copies[:inputs]),
            sum(copies[inputs + others :], 0.0),
        ]
        table = self._group.all_gather([*map(float, own), *marks, *[0] * (2 * MAX_TENSORS - len(marks))])
        is_known, has_loader = table[:, :2].any(dim=0).tolist()
        same_inputs, same_loss = ((table[:, 2:4] == table[0, 2:4]) & (table[:, 2:4] != 0)).all(dim=0).tolist()
        shared = set.intersection(*map(set, table[:, 4:].tolist())) - {0}
        is_first, now = self._inputs is None, table[0, 2:3].tolist()
        # What is equal on all ranks and new in this step is data. What stays, such as a mask, is not.
        moves = bool(shared - self._shared) and now != self._inputs
        self._shared, self._inputs = shared, now
        if is_known or not (moves or same_inputs or (same_loss and not now[0])):
            self._began, self._has_differed = None, self._has_differed or not is_known
            return
        self.began_equal |= self.steps == 1 and (same_inputs or same_loss)
        self._equal_steps += 1
        self._has_moved |= moves and not is_first
        if self._equal_steps >= limit:
            self._report(has_loader or not (same_loss or self._has_moved))

    def _report(self, has_loader: bool) -> None:
        config = self._context.config
        fact = f"all {self._group.size} ranks trained on the same batches for {self._equal_steps} steps"
        # One fixed batch, as in a last fit after the real training, gives the model of one process.
        is_harmless = not self._has_moved and (has_loader or self._has_differed)
        if not (
            is_harmless
            or config.allow_same_batches
            or config.split_batch
            or self._source.learns_from_rewards()
        ):
            raise Refusal(
                f"{fact}, so the extra ranks gain nothing. Read the data through a torch DataLoader, draw "
                "each batch at random in its own step (all ranks shuffle the first epoch equally), or run "
                "with --nproc 1. To go on as it is, pass --allow-same-batches."
            )
        self._is_allowed, self._began = True, None
        self._context.note(f"{fact}. While that lasts, the global batch is no larger than one rank's.")
