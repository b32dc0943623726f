"""Labels runs by what differs between them. No two get the same label, and none is long."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile

from dmon.words import cut

# This leaves room for a run's figures in 80 columns. What is as short as the second stays whole.
MAX_CHARS, SHORT_CHARS = 28, 20
# No number is longer than this.
SHORT_VALUE_CHARS = 9
# A number such as 3e-4 or 0.5 stays whole, with the letters around it.
_WORD = re.compile(r"((?:\d\.\d|\de-\d|[^\W_])+)")


def labels(names: Sequence[str], settings: Sequence[Mapping[str, str]]) -> list[str]:
    """`settings` holds each run's differing ones, the most telling first."""
    by_name = differing_parts(names)
    by_setting = [_assignments(each, each) for each in settings]
    if max(map(len, by_setting), default=0) > SHORT_CHARS:
        chosen = _telling_apart(settings)
        by_setting = [_assignments(chosen, each) for each in settings]
        if max(map(len, by_setting)) > MAX_CHARS:
            by_setting = _compact(chosen, settings)
    joined = [text or part for text, part in zip(by_setting, by_name, strict=True)]
    # Runs with the same settings are told apart by the little in which their own names differ.
    for text in (text for text, uses in Counter(by_setting).items() if text and uses > 1):
        twins = [at for at, each in enumerate(by_setting) if each == text]
        for at, part in zip(twins, differing_parts([names[at] for at in twins], 0), strict=True):
            joined[at] += f" {part}"
    fitting = (each for each in (joined, by_name) if max(map(len, each), default=0) <= MAX_CHARS)
    return _numbered([cut(text, MAX_CHARS) for text in next(fitting, joined)])


def differing_parts(texts: Sequence[str], whole_up_to: int = SHORT_CHARS) -> list[str]:
    """Each text without the words that all of them share at their start, at their end, or in between."""
    if len(set(texts)) < 2 or max(map(len, texts)) <= whole_up_to:
        return list(texts)
    # Separators and words in turn.
    pieces = [_WORD.split(text) for text in texts]
    words = [each[1::2] for each in pieces]
    start = _shared_start(words)
    end = _shared_start([each[start:][::-1] for each in words])
    shared = set.intersection(*(set(each[start : len(each) - end]) for each in words))
    parts = []
    for own, split in zip(words, pieces, strict=True):
        kept = {at for at in range(start, len(own) - end) if own[at] not in shared}
        # A bare number needs the word before it, as in `version_3`.
        kept |= {at - 1 for at in kept if at and own[at][0].isdigit() and own[at - 1].isalpha()}
        parts.append("".join(split[2 * at] * (at > min(kept)) + own[at] for at in sorted(kept)))
    parts = [part or cut(text, SHORT_CHARS) for part, text in zip(parts, texts, strict=True)]
    return parts if len(set(parts)) == len(set(texts)) else list(texts)


def _assignments(names: Iterable[str], settings: Mapping[str, str]) -> str:
    return " ".join(f"{name}={settings[name]}" for name in names if name in settings)


def _compact(names: list[str], settings: Sequence[Mapping[str, str]]) -> list[str]:
    """A number keeps its name. A text such as a model's needs none, and keeps only what differs."""
    parts: list[list[str]] = [[] for _ in settings]
    for name in names:
        values = {at: each[name] for at, each in enumerate(settings) if name in each}
        if max(map(len, values.values())) <= SHORT_VALUE_CHARS:
            texts = [f"{name}={value}" for value in values.values()]
        else:
            texts = _own_words(list(values.values()))
        for at, text in zip(values, texts, strict=True):
            parts[at].append(text)
    return list(map(" ".join, parts))


def _own_words(texts: list[str]) -> list[str]:
    """Each text's first word that no other has, such as `8B`. A text without one stays whole."""
    words = {text: _WORD.findall(text) for text in texts}
    uses = Counter(word for own in words.values() for word in set(own))
    return [next((word for word in words[text] if uses[word] == 1), text) for text in texts]


def _shared_start(lists: list[list[str]]) -> int:
    return len(list(takewhile(lambda words: len(set(words)) == 1, zip(*lists, strict=False))))


def _telling_apart(settings: Sequence[Mapping[str, str]]) -> list[str]:
    """The first names, without those that tell no more runs apart than the ones before them."""
    chosen: list[str] = []
    kinds = 1
    known = [each for each in settings if each]
    for name in dict.fromkeys(name for each in sorted(known, key=len, reverse=True) for name in each):
        count = len({tuple(each.get(key) for key in [*chosen, name]) for each in known})
        if count > kinds or not chosen:
            chosen, kinds = [*chosen, name], count
    return chosen


def _numbered(texts: list[str]) -> list[str]:
    if len(set(texts)) == len(texts):
        return texts
    uses, room = Counter(texts), MAX_CHARS - len(f" #{len(texts)}")
    return [text if uses[text] == 1 else f"{cut(text, room)} #{at}" for at, text in enumerate(texts, 1)]
