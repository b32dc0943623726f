"""What a file teaches about itself while it is read, which may change what its earlier lines mean."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Relearned(Exception):
    """A lesson changed what earlier lines mean, so the file must be read again."""


class Source(NamedTuple):
    """A kind of line that could be the training curve."""

    # The loss's printed name; empty for lines that have steps and no loss.
    loss: str
    # The word for its counter; empty where there is none.
    counter: str
    # True where the counter stands on an earlier line.
    borrowed: bool = False


@dataclass
class Lessons:
    """Outlives a rewind. Each lesson is learned once or a bounded number of times."""

    source: Source | None = None
    # The source holds up to this line, which keeps two rivals from taking turns for ever.
    settled_until: int = 0
    labels_are_steps: bool = False
    # Sources whose counter does not tell their readings apart, so that they are only numbered.
    numbered: set[Source] = field(default_factory=set)
    # The Trainer's dicts arrive in bursts, far behind its bar.
    dicts_lag: bool = False
    ranks_per_node: int = 1
    # Totals that the steps went past, and lines that announced an end that did not come.
    false_totals: set[float] = field(default_factory=set)
    false_endings: list[int] = field(default_factory=list)
