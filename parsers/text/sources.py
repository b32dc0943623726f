"""Which of a file's lines are its training curve: the finest series of losses."""

from typing import NamedTuple

from parsers import names
from parsers.text.counters import Reach
from parsers.text.layout import Layout
from parsers.text.lessons import Lessons, Relearned, Source
from parsers.text.shapes import Plan
from parsers.vocabulary import COMPONENT, PLAIN

TRAINER_BAR = "bar"

# A rival must be this far ahead, so that the file is read again only a few times however long it is.
_LEAD = 1.5
# A line with a step counts for this many lines without one, which are mostly summaries.
_STEP_WEIGHT = 4.0
# Steps without any loss are a curve only while there is nothing else.
_NO_LOSS_WEIGHT = 1e-9
# A lone `aux_loss: 0.01` is a setting; it takes this many to be a curve.
_SIGHTINGS_OF_A_COMPONENT = 3
# Readings that show that a line with a step is about training, though it has no loss.
_SIGNS_OF_TRAINING = {names.EVAL_LOSS, names.LR, names.GRAD_NORM, names.TOKENS_PER_S, names.SAMPLES_PER_S}
_SIGNS_OF_TRAINING |= {names.TOKENS_PER_S_PER_DEVICE, "train_time"}


class Surroundings(NamedTuple):
    """What earlier lines offer to a loss that has no counter of its own."""

    heading: Layout | None
    evaluating: bool
    trainer_bar: bool
    epoch: bool


class Election:
    def __init__(self, lessons: Lessons) -> None:
        self._lessons = lessons
        # The chosen source's readings, which the caller counts.
        self.readings = 0
        self._weights: dict[Source, float] = {}
        self._rivals: dict[Source, tuple[int, bytes | None]] = {}

    def admit(self, plan: Plan, line: bytes, line_number: int, around: Surroundings) -> Source | None:
        """The curve's source, if the line is of it. Raises Relearned where the line's source ousts it."""
        source = self._source_of(plan, around) if plan.loss else _source_without_loss(plan.layout)
        if source is None:
            return None
        grade = plan.loss.meaning.grade if plan.loss else 0
        if source not in self._weights:
            # A line with both losses and no bar is mostly an estimate made for an evaluation.
            fine = source.counter not in ("", "epoch") and (plan.layout.bar or not plan.evaluation)
            weight = (_STEP_WEIGHT if fine else 1.0) * min(grade / PLAIN, 1) ** 2
            self._weights[source] = weight if source.loss else _NO_LOSS_WEIGHT
        position = line[plan.count] if plan.count else None
        wins = source == self._lessons.source or self._challenge(source, grade, position, line_number)
        return source if wins else None

    def _source_of(self, plan: Plan, around: Surroundings) -> Source | None:
        assert plan.loss
        name, layout = plan.loss.own_name, plan.layout
        if layout.reach is not None:
            return Source(name, layout.counter_word)
        bare = Source(name, "")
        if around.evaluating and bare != self._lessons.source and "train" not in name:
            return None
        if layout.trainer_dict:
            with_bar = Source(name, TRAINER_BAR, borrowed=True)
            return with_bar if around.trainer_bar and with_bar not in self._lessons.numbered else bare
        if around.heading:
            return Source(name, around.heading.counter_word, borrowed=True)
        return Source(name, "epoch", borrowed=True) if around.epoch and bare != self._lessons.source else bare

    def _challenge(self, source: Source, grade: int, position: bytes | None, line_number: int) -> bool:
        """Count a rival's line. True if it is the file's first source."""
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


def _source_without_loss(layout: Layout) -> Source | None:
    signs = {column.meaning.name for column in layout.columns} & _SIGNS_OF_TRAINING
    has_step = layout.reach in (Reach.STEP, Reach.GLOBAL) and not (layout.evaluating and layout.bar)
    evaluates_epochs = layout.reach is Reach.EPOCH and names.EVAL_LOSS in signs
    trains = has_step and (signs or layout.from_pattern)
    return Source("", layout.counter_word) if trains or evaluates_epochs else None
