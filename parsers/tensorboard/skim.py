"""The tags and the span of the loss in some bytes of an event file, by which `dmon` tells writers apart."""

import math
from dataclasses import dataclass

from parsers import names
from parsers.events import STEP, TIME
from parsers.tensorboard.scalars import ScalarReader
from parsers.tensorboard.tags import meaning_of_tag


@dataclass(frozen=True)
class LoggedAt:
    """The step and the time of a reading."""

    step: float
    time: float


@dataclass(frozen=True)
class EventSummary:
    """What a part of an event file shows."""

    # Each tag's first and last reading, in the order in which the tags appear.
    spans: dict[str, tuple[LoggedAt, LoggedAt]]
    # The time of the first record, which a writer writes as it opens the file.
    opened: float = math.nan
    purge_step: float | None = None
    # Whether it is what `add_hparams` writes: settings, and one closing value for each metric.
    is_hparams: bool = False

    def best_tags(self, series: str = "") -> dict[str, tuple[int, str]]:
        """For each name in `names`, the priority and the tag, ended by `series`, that would hold it."""
        best: dict[str, tuple[int, str]] = {}
        for tag in (f"{tag}/{series}" if series else tag for tag in self.spans):
            meaning = meaning_of_tag(tag)
            if meaning and meaning.name in names.ALL and meaning.priority > best.get(meaning.name, (-1,))[0]:
                best[meaning.name] = meaning.priority, tag
        return best

    def loss_tag(self, series: str = "") -> str | None:
        """As the file spells it."""
        holder = self.best_tags(series).get(names.LOSS)
        return holder[1].removesuffix(f"/{series}" if series else "") if holder else None


def skim_events(data: bytes) -> EventSummary:
    """`data` may begin or end in the middle of a record."""
    reader = ScalarReader()
    spans = {
        tag: (LoggedAt(*rows[0, [STEP, TIME]].tolist()), LoggedAt(*rows[-1, [STEP, TIME]].tolist()))
        for tag, rows in reader.feed(data).items()
    }
    is_hparams = b"_hparams_/session_end_info" in data and all(
        first == last for first, last in spans.values()
    )
    return EventSummary(spans, reader.opened, reader.purge_step, is_hparams)
