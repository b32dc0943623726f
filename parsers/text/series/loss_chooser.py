"""Chooses which kind of line is a file's training loss: the one printed most often, by weight."""

from functools import lru_cache

from parsers import names
from parsers.text.line.counters import CounterKind
from parsers.text.line.layout import LineLayout
from parsers.text.series.state import LogLine, LossKey, NeedsReparse, ReaderState, RecordState
from parsers.vocabulary import COMPONENT_LOSS, TOTAL_LOSS, is_accuracy, is_reward

# The `LossKey.counter` of the Trainer's dicts.
TRAINER_BAR = "bar"

# Another kind must be this far ahead, so that the file is reparsed only a few times however long it is.
_LEAD = 1.5
# A line with a step counts for this many lines without one, which are mostly summaries.
_STEP_WEIGHT = 4.0
# Generated samples can outnumber the lines of the loss.
_SENTENCE_WEIGHT = 0.01
# Steps without any loss are chosen only while there is nothing else.
_NO_LOSS_WEIGHT = 1e-9
# A lone `aux_loss: 0.01` is a setting, and a lone sentence a remark; it takes this many to be a series.
_MIN_COMPONENT_LINES = 3
# Readings that show that a line with a step is about training, though it has no loss.
_SIGNS_OF_TRAINING = {names.EVAL_LOSS, names.LR, names.GRAD_NORM, names.TOKENS_PER_S, names.SAMPLES_PER_S}
_SIGNS_OF_TRAINING |= {names.TOKENS_PER_S_PER_DEVICE}


class LossChooser:
    """Counts and weighs the lines of each kind. The choice itself is `LearnedFormat.loss_key`."""

    def __init__(self, state: ReaderState) -> None:
        self._state, self._learned = state, state.learned
        self._weights: dict[LossKey, float] = {}
        # For each kind but the chosen one: its number of readings, and the counter of the last.
        self._candidates: dict[LossKey, tuple[int, bytes | None]] = {}
        # The series' lines that were also counted for another kind.
        self._strays = 0
        # The kinds that are the Trainer's own log of its steps.
        self._of_trainer: set[LossKey] = set()

    def key_if_chosen(self, line: LogLine, bar_seen: bool, readings: int) -> LossKey | None:
        """The line's key, if it belongs to the loss series, which has `readings` so far.

        Raises NeedsReparse if its kind of line proves to be the better series.
        """
        plan, loss = line.plan, line.plan.loss
        key = self._key_of(line, loss.own_name, bar_seen) if loss else _key_without_loss(line)
        if key is None or (self._state.loss_from_patterns and not plan.layout.from_pattern):
            return None
        if plan.layout.sentence:
            key = key._replace(sentence=True)
        priority, learned = loss.meaning.priority if loss else 0, self._learned
        if key not in self._weights:
            # A line with both losses and no bar is mostly an estimate made for an evaluation.
            per_step = key.counter not in ("", "epoch") and (plan.layout.bar or not plan.eval_loss)
            weight = (_STEP_WEIGHT if per_step else 1.0) * min(priority / TOTAL_LOSS, 1) ** 2
            weight *= _SENTENCE_WEIGHT if key.sentence else 1.0
            self._weights[key] = weight if key.name else _NO_LOSS_WEIGHT
        if plan.layout.trainer_dict and plan.layout.format and plan.layout.column(names.LR):
            self._of_trainer.add(key)
        if key == learned.loss_key:
            return key
        # A line that happens to follow a counter still belongs to a series that has none.
        bare = key._replace(counter="", borrowed=False)
        stray = bare if key.borrowed and bare == learned.loss_key else None
        self._strays += stray is not None
        if plan.layout.may_be_setting:
            return stray
        counter = line.text[plan.count] if plan.count else None
        count, last = self._candidates.get(key, (0, None))
        count += counter is None or counter != last
        self._candidates[key] = count, counter
        doubtful = priority <= COMPONENT_LOSS and (not key.counter or key.borrowed)
        doubtful |= key.sentence
        if doubtful and count < _MIN_COMPONENT_LINES:
            return stray
        if learned.loss_key is None and not doubtful:
            learned.loss_key = key
            return key
        if self._state.line_number > learned.settled_until and self._leads(key, count, readings):
            learned.loss_key, learned.settled_until = key, self._state.line_number
            raise NeedsReparse
        return stray

    def _leads(self, key: LossKey, count: int, readings: int) -> bool:
        if (chosen := self._learned.loss_key) is None:
            return True
        is_trainers = key in self._of_trainer
        if is_trainers != (chosen in self._of_trainer):
            other = chosen if is_trainers else key
            if other.borrowed or not other.counter:
                # A model's own prints come with each micro-batch, so their number says nothing.
                return is_trainers
        lines = readings - self._strays
        if _without_heading(key) == chosen or _without_heading(chosen) == key:
            # One kind of line, with a counter above some: the more usual form wins.
            return count > _LEAD * lines
        return count * self._weights[key] > _LEAD * lines * self._weights.get(chosen, 0)

    def _key_of(self, line: LogLine, name: str, bar_seen: bool) -> LossKey | None:
        layout, chosen = line.plan.layout, self._learned.loss_key
        if layout.counter_kind is not None:
            return LossKey(name, layout.counter_word)
        bare = LossKey(name, "")
        if layout.trainer_dict:
            with_bar = LossKey(name, TRAINER_BAR, borrowed=True)
            return with_bar if bar_seen and with_bar not in self._learned.numbered else bare
        if line.record is RecordState.EVALUATION and bare != chosen and "train" not in name:
            return None
        if line.heading:
            return LossKey(name, line.heading.plan.layout.counter_word, borrowed=True)
        has_epoch = self._state.epoch is not None
        return LossKey(name, "epoch", borrowed=True) if has_epoch and bare != chosen else bare


def _without_heading(key: LossKey) -> LossKey | None:
    has_heading = key.borrowed and key.counter != TRAINER_BAR
    return key._replace(counter="", borrowed=False) if has_heading else None


def _key_without_loss(line: LogLine) -> LossKey | None:
    key = _own_key_without_loss(line.plan.layout, bool(line.heading))
    if key and key.borrowed and line.heading:
        return key._replace(counter=line.heading.plan.layout.counter_word)
    return key


@lru_cache(maxsize=1024)
def _own_key_without_loss(layout: LineLayout, has_heading: bool) -> LossKey | None:
    given = [column.meaning.name for column in layout.columns]
    has_reward = not layout.sentence and any(map(is_reward, given))
    if layout.counter_kind is None and has_reward and layout.only_pairs:
        if has_heading:
            return LossKey("", "", borrowed=True)
        # Such as the Trainer's dicts. A reward alone on its line is more often one sample's.
        return LossKey("", "") if len(given) > 1 else None
    has_result = has_reward or (not layout.sentence and any(map(is_accuracy, given)))
    signs = layout.format or layout.from_pattern or not _SIGNS_OF_TRAINING.isdisjoint(given)
    has_step = layout.counter_kind in (CounterKind.STEP, CounterKind.GLOBAL)
    trains = has_step and not (layout.evaluating and layout.bar) and (signs or has_result)
    evaluates_epochs = layout.counter_kind is CounterKind.EPOCH and (names.EVAL_LOSS in given or has_result)
    return LossKey("", layout.counter_word) if trains or evaluates_epochs else None
