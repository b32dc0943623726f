"""Checks that the ranks have drawn the same data set, split and hyperparameters."""

from collections import Counter
from collections.abc import Sized
from typing import Any

from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from harness import frames, rng
from harness.context import RankContext
from harness.errors import Refusal
from harness.observe.hooks import Loader
from harness.parallel import caller, guesses
from harness.parallel.fingerprints import SAMPLED_ENTRIES, fingerprint
from harness.parallel.peers import Peers
from harness.parallel.seeds import Seeds


class SameDataCheck:
    """Compares fingerprints through the store, since a line of the script may run on some ranks only."""

    def __init__(self, context: RankContext, peers: Peers, seeds: Seeds, source: guesses.Source) -> None:
        self._context, self._peers, self._seeds, self._source = context, peers, seeds, source
        self._visits: Counter[object] = Counter()
        # The variables that held data when the first model was built.
        self._prepared: set[str] | None = None

    def holds(self, loader: Loader, made_at: int, line: str) -> bool:
        """Before a loader is sharded. Items are read only if the data sets look different."""
        data: Any = loader.dataset
        if isinstance(data, IterableDataset) or not isinstance(data, Sized):
            return True
        rows = len(data), getattr(loader.sampler, "indices", None)
        # By where the loader was made, so that rank 0's look at a batch matches the others' first pass.
        if not self._differing({"data": (*rows, data)}, made_at):
            return True
        with rng.drawing_from(self._seeds.rank0_states()):
            items = [data[i] for i in range(0, len(data), len(data) // SAMPLED_ENTRIES + 1)]  # type: ignore[index]
        if not self._differing({"items": (*rows, items)}, made_at):
            return True
        if not (self._source.knows_ranks() or self._source.learns_from_rewards()):
            raise Refusal(
                f"the ranks hold different data in the loader at {line}, so one may train on rows that "
                "another holds out. Seed whatever splits or makes the data, just before it does. If each "
                f"rank is meant to have its own, pass --no-shard {line}."
            )
        return self._leave_unsharded(line)

    def draws_alike(self, first: object, line: str) -> bool:
        """For the first batch of a sampler or a stream, drawn from random numbers that all ranks share."""
        return not self._differing({"first": first}, frames.call_site()) or self._leave_unsharded(line)

    def check_new_model(self, optimizer: Optimizer) -> None:
        """A loop with no loader leaves each rank its own random numbers, also for what is drawn after it."""
        groups = optimizer.param_groups
        values: dict[str, object] = {
            f"the optimizer's {name}": [g[name] for g in groups if isinstance(g[name], float | tuple)]
            for name in optimizer.defaults
        }
        arrays = {
            name: value for name, value in caller.variables(depth=2) if _is_array(value) and name[:1] != "_"
        }
        if self._prepared is None:
            self._prepared = {name for name, a in arrays.items() if len(set(map(fingerprint, a[:8]))) > 1}
        elif self._seeds.own and not self._source.knows_ranks():
            values |= {f"`{n}`": arrays[n] for n in self._prepared & arrays.keys()}
        if names := self._differing(values, frames.call_site()):
            raise Refusal(
                f"{names[0]} differs between ranks when the optimizer at {caller.line()} is made. If it is "
                "drawn at random, seed the generator just before that. Ranks draw alike by themselves only "
                "after a pass over a DataLoader has ended, or its iterator is deleted. If data is meant to "
                "differ, pass --script-kind ranked."
            )

    def check_permutations(self, rows: int) -> None:
        """Inside a pass each rank draws its own. One of the batch's `rows` is meant to, as in mixup."""
        found = {name: a for name, a in caller.variables() if _is_permutation(a) and len(a) != rows}
        for name in self._differing(found, 0):
            self._context.note(
                f"the permutation `{name}` differs between ranks, since it was drawn during a pass over a "
                "loader. If all ranks should use the same one, seed its generator just before."
            )

    def _differing(self, values: dict[str, Any], site: int) -> list[str]:
        self._visits[site] += 1
        own = {name: fingerprint(value) for name, value in values.items()}
        ranks = self._peers.all_gather(f"equal/{site}/{self._visits[site]}", own) or []
        return [name for name in sorted(own) if any(each.get(name, own[name]) != own[name] for each in ranks)]

    def _leave_unsharded(self, line: str) -> bool:
        if self._context.config.split_batch:
            raise Refusal(
                f"--split-batch needs the same batches on every rank, but the loader at {line} "
                "gives each its own. Seed whatever shuffles or makes its data, or leave that option out."
            )
        self._context.note(f"the loader at {line} gives each rank other data, so it stays as it is.")
        return False


def _is_array(value: Any) -> bool:
    is_array = type(value).__name__ in ("Tensor", "ndarray") and value.ndim > 0
    return type(value) in (list, tuple) or (is_array and not getattr(value, "requires_grad", False))


def _is_permutation(value: Any) -> bool:
    if not _is_array(value) or getattr(value, "ndim", 1) != 1 or getattr(value, "is_cuda", False):
        return False
    first = value[:SAMPLED_ENTRIES] if type(value) in (list, tuple) else value[:SAMPLED_ENTRIES].tolist()
    are_indices = all(type(each) is int and 0 <= each < len(value) for each in first)
    return are_indices and len(set(first)) == len(first) > 2
