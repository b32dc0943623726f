"""Makes sure that a script with no DataLoader gives each rank batches of its own."""

from harness.context import RankContext
from harness.errors import Refusal
from harness.observe.hooks import Backward
from harness.parallel import guesses
from harness.parallel.data import batches
from harness.parallel.private_group import PrivateGroup
from harness.parallel.seeds import Seeds

# Counted in steps whose batches were equal on all ranks. The first is drawn before the ranks are reseeded,
# and a script that prefetches has drawn the second too.
RESEED_OWN_GENERATORS_AT = 3
REFUSE_AT = 6


class SameBatchCheck:
    """Compares the ranks' batches once a step until they differ. It reseeds them, and at last refuses."""

    def __init__(self, context: RankContext, group: PrivateGroup, seeds: Seeds) -> None:
        self._context, self._group, self._seeds = context, group, seeds
        self._equal_steps = 0
        self._checked_step: int | None = None
        self._have_differed = False

    def check(self, backward: Backward) -> None:
        step = self._context.recorder.progress.steps_this_attempt
        if self._context.loop.loaders.current or self._have_differed or step == self._checked_step:
            return
        self._checked_step = step
        if self._context.config.split_batch:
            raise Refusal(
                f"--split-batch cuts a DataLoader's batches, and {guesses.script_line()} reads from none. "
                "Leave that option out, and divide the script's batch size by the number of ranks."
            )
        # Either can show equal batches: dropout varies the loss of equal inputs, and inputs may be unseen.
        inputs, loss = backward.inputs, backward.logged_loss
        marks = [batches.fingerprint(inputs), batches.fingerprint(loss)]
        table = self._group.all_gather([*marks, bool(inputs), loss is not None])
        equal, known = (table == table[0]).all(dim=0)[:2], table[:, 2:].all(dim=0)
        if not (equal & known).any():
            self._have_differed = True
            return
        self._equal_steps += 1
        if self._equal_steps == 1:
            self._seeds.reseed_per_rank()
        elif self._equal_steps == RESEED_OWN_GENERATORS_AT:
            self._seeds.reseed_script_generators()
        elif self._equal_steps == REFUSE_AT:
            self._refuse()

    def finish(self) -> None:
        if not self._have_differed and self._equal_steps >= RESEED_OWN_GENERATORS_AT:
            self._refuse()

    def _refuse(self) -> None:
        raise Refusal(
            f"all {self._group.size} ranks trained on the same batches for {self._equal_steps} steps, so "
            "the extra ranks gain nothing. Read the data through a torch DataLoader, draw each batch at "
            "random in its own step (all ranks shuffle the first epoch equally), or run with --nproc 1."
        )
