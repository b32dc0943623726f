"""Makes sure that a script with no DataLoader gives each rank batches of its own."""

from torch import Tensor

from harness.errors import Refusal
from harness.training import batches
from harness.training.channel import Channel
from harness.training.randomness import Seeds

# Counted in steps whose batches were equal on all ranks. The first is drawn before the ranks part
# ways, and a script that prefetches has drawn the second too.
RESEED_OWN_GENERATORS_AT = 3
REFUSE_AT = 6


class Variety:
    def __init__(self, channel: Channel, seeds: Seeds) -> None:
        self._channel, self._seeds = channel, seeds
        self._equal_steps = 0
        self.proven = False

    def check(self, inputs: list[Tensor], loss: Tensor | float | None) -> None:
        """Once a step, until the ranks have differed. Dropout varies the loss of equal inputs."""
        marks = [batches.fingerprint(inputs), batches.fingerprint(loss)]
        table = self._channel.gather([*marks, bool(inputs), loss is not None])
        equal, known = (table == table[0]).all(dim=0)[:2], table[:, 2:].all(dim=0)
        if not (equal & known).any():
            self.proven = True
            return
        self._equal_steps += 1
        if self._equal_steps == 1:
            self._seeds.part_ways_if_alike()
        elif self._equal_steps == RESEED_OWN_GENERATORS_AT:
            self._seeds.part_own_generators()
        elif self._equal_steps == REFUSE_AT:
            self._refuse()

    def at_end(self) -> None:
        if not self.proven and self._equal_steps >= RESEED_OWN_GENERATORS_AT:
            self._refuse()

    def _refuse(self) -> None:
        raise Refusal(
            f"all {self._channel.size} ranks trained on the same batches for {self._equal_steps} steps, so "
            "the extra ranks gain nothing. Read the data through a torch DataLoader, draw each batch at "
            "random in its own step (the first epoch's shuffle is alike on all ranks), or run with --nproc 1."
        )
