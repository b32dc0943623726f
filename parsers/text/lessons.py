"""What a file teaches about itself, and the choice of the lines that are its training curve."""

from dataclasses import dataclass, field
from typing import NamedTuple

from parsers.text.counters import Reach
from parsers.text.layout import Layout
from parsers.vocabulary import COMPONENT, PLAIN

# A rival must be this far ahead, so that the file is read again only a few times however long it is.
_LEAD = 1.5
# A line with a step counts for this many lines without one, which are mostly summaries.
_STEP_WEIGHT = 4.0
# Steps without any loss are a curve only while there is nothing else.
_NO_LOSS_WEIGHT = 1e-9
# A lone `aux_loss: 0.01` is a setting; it takes this many to be a curve.
_SIGHTINGS_OF_A_COMPONENT = 3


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


class Election:
    """Takes the finest series of losses as the curve: summaries count only where there is nothing finer."""

    def __init__(self, lessons: Lessons) -> None:
        self._lessons = lessons
        # The chosen source's readings, which the caller counts.
        self.readings = 0
        self._weights: dict[Source, float] = {}
        self._rivals: dict[Source, tuple[int, object]] = {}

    def seat(self, source: Source, layout: Layout, reach: Reach | None, grade: int) -> None:
        """Note how much a line of this source counts."""
        if source not in self._weights:
            weight = _STEP_WEIGHT if reach and not (layout.column("eval_loss") and not layout.bar) else 1.0
            self._weights[source] = weight * min(grade / PLAIN, 1) ** 2 if source.loss else _NO_LOSS_WEIGHT

    def challenge(self, source: Source, grade: int, position: object, line_number: int) -> bool:
        """Count a rival's line. True if it is the first source; raises Relearned if it ousts another."""
        lessons = self._lessons
        count, last = self._rivals.get(source, (0, None))
        count += position is None or position != last
        self._rivals[source] = count, position
        doubtful = bool(source.loss) and grade <= COMPONENT and (not source.counter or source.borrowed)
        if doubtful and count < _SIGHTINGS_OF_A_COMPONENT:
            return False
        if lessons.source is None and not doubtful:
            lessons.source = source
            return True
        held = self.readings * self._weights.get(lessons.source, 0) if lessons.source else 0
        if line_number > lessons.settled_until and count * self._weights[source] > _LEAD * held:
            lessons.source, lessons.settled_until = source, line_number
            raise Relearned
        return False
