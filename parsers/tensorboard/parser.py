"""The parser of event files: gives the tags their meanings, and their scalars as readings."""

import math

from parsers import names
from parsers.events import (
    FIRST_VALUE,
    LINE,
    STEP,
    Damaged,
    Event,
    Facts,
    Floats,
    Notice,
    Readings,
    Reparse,
    StepUnit,
)
from parsers.tensorboard.numbering import Numbering
from parsers.tensorboard.scalars import ScalarReader
from parsers.tensorboard.tags import counts_samples, meaning_of_tag
from parsers.vocabulary import MAX_METRICS, TOO_MANY_METRICS, Meaning, plain_name

_GOES_BACK = "logs the loss at steps that go back; each step shows its last reading"


class TensorBoardParser:
    """Gives a series for each tag. Where tags have the same meaning, the highest priority takes it."""

    def __init__(
        self, series: str = "", held: frozenset[tuple[str, str]] = frozenset(), has_steps: bool = False
    ) -> None:
        """The arguments are the fields of `TagContext`."""
        self._series, self._held, self._has_steps = series, dict(held), has_steps
        # For each name in `names`, the priority and the tag that has it. It survives a rewind.
        self._holders: dict[str, tuple[int, str]] = {}
        # Whether the x axis, which is the loss's, counts samples. Tags on the other axis are left out.
        self._by_samples = False
        self._numbering = Numbering()
        self.rewind()

    def rewind(self) -> None:
        self._reader = ScalarReader()
        self._numbering.rewind()
        self._meanings: dict[str, Meaning | None] = {}
        self._last_loss_step = -math.inf

    def finish(self) -> list[Event]:
        return []

    def feed(self, data: bytes) -> list[Event]:
        found = self._reader.feed(data)
        if self._series:
            found = {f"{tag}/{self._series}": rows for tag, rows in found.items()}
        has_given_readings, loss_before = bool(self._meanings), self._loss_tag
        if self._name([tag for tag in found if tag not in self._meanings]):
            return [Reparse()]
        meanings = {tag: meaning for tag in found if (meaning := self._meanings.get(tag))}
        found = {tag: found[tag] for tag in meanings}
        self._numbering.watch(found)
        has_changed = not self._has_steps and self._numbering.decide(self._loss_tag)
        if has_given_readings and (
            has_changed or (self._numbering.is_active and loss_before != self._loss_tag)
        ):
            return [Reparse()]
        unit: StepUnit = "sample" if self._by_samples else "step"
        if self._numbering.is_active:
            self._numbering.number(found, self._loss_tag)
            unit = "reading"
        events: list[Event] = []
        for tag, meaning in meanings.items():
            rows = found[tag]
            rows[:, LINE] = math.nan
            meaning.convert(rows[:, FIRST_VALUE])
            events.append(Readings(None, (meaning.name,), rows))
            if meaning.name == names.LOSS and self._goes_back(rows[:, STEP]):
                events.append(Notice(_GOES_BACK))
        if events:
            events += [Facts(format="tensorboard", step_unit=unit), *map(Notice, self._numbering.notices())]
        if len(self._meanings) > MAX_METRICS:
            events.append(Notice(TOO_MANY_METRICS))
        if (splitter := self._reader.splitter).damaged:
            events.append(Damaged(splitter.damaged))
            splitter.damaged = 0
        return events

    @property
    def _loss_tag(self) -> str | None:
        return self._holders[names.LOSS][1] if names.LOSS in self._holders else None

    def _goes_back(self, steps: Floats) -> bool:
        before, self._last_loss_step = self._last_loss_step, steps[-1]
        return bool(steps[0] < before or (steps[1:] < steps[:-1]).any())

    def _name(self, tags: list[str]) -> bool:
        """Give new tags their names. True if that changes the meaning of a tag that was named before."""
        meanings = {tag: meaning_of_tag(tag) for tag in tags}
        for tag, meaning in meanings.items():
            if meaning and meaning.name == names.LOSS and self._takes(tag, meaning):
                return True
        by_samples = counts_samples(self._holders.get(names.LOSS, (0, ""))[1])
        if by_samples != self._by_samples:
            self._by_samples = by_samples
            self._holders = {names.LOSS: self._holders[names.LOSS]}
            if self._meanings:
                return True
        meanings = {
            tag: each if counts_samples(tag) == by_samples else None for tag, each in meanings.items()
        }
        for tag, meaning in meanings.items():
            if meaning and meaning.name in names.ALL and self._takes(tag, meaning):
                return True
        for tag, meaning in meanings.items():
            holds = meaning and self._holders.get(meaning.name, (0, ""))[1] == tag
            if holds or not meaning:
                self._meanings[tag] = meaning
            elif len(self._meanings) <= MAX_METRICS:
                self._meanings[tag] = Meaning(plain_name(tag)) if len(self._meanings) < MAX_METRICS else None
        return False

    def _takes(self, tag: str, meaning: Meaning) -> bool:
        """Let the tag hold its meaning if none better does. True if it takes it from one with readings."""
        if self._held.get(meaning.name, tag) != tag:
            return False
        priority, holder = self._holders.setdefault(meaning.name, (meaning.priority, tag))
        if meaning.priority > priority:
            self._holders[meaning.name] = meaning.priority, tag
        return meaning.priority > priority and holder in self._meanings
