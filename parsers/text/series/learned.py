"""What is learned about a file while it is read, which may change what its earlier lines mean."""

from dataclasses import dataclass, field
from typing import NamedTuple


class NeedsReparse(Exception):
    """`LearnedFormat` has changed, so the file must be read again from its start."""


class LossKey(NamedTuple):
    """Identifies a kind of line that could be the loss series."""

    # The loss's printed name; empty for lines that have steps and no loss.
    name: str
    # The word for its counter; empty where there is none.
    counter: str
    # True where the counter stands on an earlier line.
    borrowed: bool = False


@dataclass
class LearnedFormat:
    """Survives a rewind. Each field changes a bounded number of times, so that reparsing ends."""

    loss_key: LossKey | None = None
    # `loss_key` cannot change up to this line, which keeps two kinds from replacing each other for ever.
    settled_until: int = 0
    labels_are_steps: bool = False
    # Kinds of line whose counter does not tell their readings apart, so that they are only numbered.
    numbered: set[LossKey] = field(default_factory=set)
    # The Trainer's dicts arrive in bursts, far behind its bar.
    dicts_lag: bool = False
    ranks_per_node: int = 1
    # Totals that the steps went past, and lines that announced an end that did not come.
    false_totals: set[float] = field(default_factory=set)
    false_endings: list[int] = field(default_factory=list)
