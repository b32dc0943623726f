"""Finds the lines of a whole chunk that have none of the words in `hints.py`, as most prose has not."""

import re
import string
from itertools import compress
from typing import NamedTuple

import numpy as np

from parsers.text.line.hints import NUMBER, PATTERNS, STATEMENT, TITLE, TO_WORDS, TRAINING, WORD
from parsers.text.line.prose import is_debug_output

# A word is compared by its first eight bytes, where a table of three has found that one may begin.
_COMPARED = 8

# A line's marks. With the first it may hold something, and with the second if it also has a number.
_ALWAYS, _WITH_NUMBER = TITLE, TRAINING
_MARK_OF_HINT = {NUMBER: _ALWAYS, TITLE: _ALWAYS, STATEMENT: _ALWAYS, TRAINING: _WITH_NUMBER}
_MARKS_OF_BYTES = {
    # An `e` is most often an exponent's.
    **dict.fromkeys(string.ascii_letters.encode().translate(None, b"eE"), WORD),
    # Of a rate, a bar or a launcher's prefix.
    **dict.fromkeys(b"/%[:", _WITH_NUMBER),
    ord("0"): NUMBER,
}
_TO_MARKS = bytes(_MARKS_OF_BYTES.get(byte, 0) for byte in range(256))
_WORDS = {
    (word[:_COMPARED], mark)
    for hint, mark in _MARK_OF_HINT.items()
    for word in re.sub(r"\(\?[=!].*?\)", "", PATTERNS[hint]).encode().split(b"|")
}


def _triples(text: bytes) -> np.ndarray:
    """A number for the three bytes that begin at each place. Five bits tell the letters apart."""
    codes = (np.frombuffer(text, np.uint8) & 31).astype(np.uint16)
    triples: np.ndarray = codes[:-2] << 10 | codes[1:-1] << 5 | codes[2:]
    return triples


_BEGINS_A_WORD = np.zeros(1 << 15, bool)
_BEGINS_A_WORD[[_triples(word)[0] for word, _ in _WORDS]] = True


class Noise(NamedTuple):
    """The shapes of lines that say nothing outside a record. Any other shape is left to `hints_of`."""

    sure: set[bytes]
    # These have numbers, so they may be rows where a header is in force.
    unless_rows: set[bytes]


def find_noise(unknown: set[bytes]) -> Noise:
    debug_output = set(filter(is_debug_output, unknown))
    if not (shapes := list(unknown - debug_output)):
        return Noise(debug_output, set())
    # Each line has a space on both sides of its own.
    text = b" " + b"  ".join(shapes) + b" " * (1 + _COMPARED)
    sizes = np.fromiter(map(len, shapes), np.intp) + 2
    starts = sizes.cumsum() - sizes
    marks = np.frombuffer(text.translate(_TO_MARKS), np.uint8).copy()
    opens_with_a_word = marks[starts + 1] == WORD
    _mark_words(text.translate(TO_WORDS), marks)
    found = np.bitwise_or.reduceat(marks, starts)
    only_words = found & (WORD | NUMBER | _ALWAYS) == WORD
    with_numbers = (found == WORD | NUMBER) & opens_with_a_word
    sure = debug_output.union(compress(shapes, only_words.tolist()))
    return Noise(sure, set(compress(shapes, with_numbers.tolist())))


def _mark_words(words: bytes, marks: np.ndarray) -> None:
    places = np.flatnonzero(_BEGINS_A_WORD.take(_triples(words[:-_COMPARED] + b" ")))
    beginnings = np.ndarray(len(words) - _COMPARED, "<u8", words, strides=(1,))[places]
    for word, mark in _WORDS:
        mask, wanted = (np.uint64(int.from_bytes(each, "little")) for each in (b"\xff" * len(word), word))
        marks[places[beginnings & mask == wanted]] |= mark
