"""Chooses the seed and the epoch of each DistributedSampler."""

from collections import Counter, defaultdict

import torch

from harness import rng
from harness.context import RankContext
from harness.observe.hooks import Loader
from harness.parallel.peers import Peers
from harness.parallel.seeds import Seeds
from harness.samplers import shuffles

# DistributedSampler adds the epoch to the seed, so a restart's seed lies further on than any epoch.
EPOCHS_APART = 1_000_003


class ShuffleSeeds:
    """The order depends on rank 0's seeds and the number of earlier shuffles, never on the script's text."""

    def __init__(self, context: RankContext, peers: Peers, seeds: Seeds) -> None:
        self._peers, self._seeds = peers, seeds
        context.resumable["shuffles"] = self
        # The number of shuffled epochs so far, for each source of a seed.
        self._epochs: Counter[str] = Counter()
        self._calls: Counter[tuple[int, int]] = Counter()
        # For each seed, the generators that have begun an epoch since the last step.
        self._generators: defaultdict[int, list[torch.Generator]] = defaultdict(list)
        self._step = 0

    def next(self, loader: Loader, call_sites: tuple[int, int]) -> list[int]:
        """`call_sites` only matches this call with rank 0's."""
        if not shuffles(loader):
            return [0, 0]
        generator = getattr(loader.sampler, "generator", None)
        seed = torch.initial_seed() if generator is None else generator.initial_seed()
        source = "global" if generator is None else f"generator {seed} {self._number(generator)}"
        order = [seed % rng.SEEDS + self._seeds.restart * EPOCHS_APART, self._epochs[source]]
        self._epochs[source] += 1
        self._calls[call_sites] += 1
        return self._peers.broadcast(f"order/{call_sites}/{self._calls[call_sites]}", order)

    def state_dict(self) -> dict[str, int]:
        return dict(self._epochs)

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._epochs = Counter(state)

    def _number(self, generator: torch.Generator) -> int:
        """Zipped loaders with equally seeded generators count their epochs apart, and so stay aligned."""
        if self._step != (step := self._peers.progress.step):
            self._step = step
            self._generators.clear()
        known = self._generators[generator.initial_seed()]
        if generator not in known:
            known.append(generator)
        return known.index(generator)
