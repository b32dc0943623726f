"""Tells from its words alone what a line may hold, so that most lines of prose need no analysis.

Lines of prose never repeat, but their words do, so each word is searched only once.
"""

import re
import string
from functools import reduce
from operator import or_

from parsers.text.line.endings import ENDING_SUBJECTS
from parsers.text.line.statements import SUBJECTS
from parsers.vocabulary import COUNTER_WORDS, EVAL_WORDS

# The bits of a line's hints. Plain integers, since an enum's operators are slow.
WORD, NUMBER, TRAINING, TITLE, STATEMENT, READING = 1, 2, 4, 8, 16, 32


def _whole(words: str) -> str:
    return "|".join(f" {word} " for word in words.split("|"))


_READINGS = "loss|mem|vram|tok|reward|episod|损失"
# Each is searched for in a word with a space on both sides. A word is a run of letters, in lower case, and of
# bytes beyond ASCII. `noise.py` needs each alternative to be plain text, with at most a lookahead after it.
PATTERNS = {
    NUMBER: _whole("nan|inf|infinity|nanms|infms|infinityms"),
    TRAINING: f"{_READINGS}|step|iter|epoch|batch|train|val|test|nll|xent|mse|cost| lr|lr ",
    # These can make a line without numbers a table's header, or the title of an evaluation.
    TITLE: f"loss|{_whole(COUNTER_WORDS)}|{_whole(EVAL_WORDS)}|验证|测试",
    STATEMENT: f"{SUBJECTS}|{ENDING_SUBJECTS}",
    # These matter wherever they stand in a line with a number.
    READING: f"{_READINGS}|{_whole(EVAL_WORDS)}|heldout|holdout|allocated| per |ps | tgs ",
}
_SEARCHES = [(hint, re.compile(pattern.encode()).search) for hint, pattern in PATTERNS.items()]
_ANY = re.compile("|".join(PATTERNS.values()).encode())
_LONG_COUNTER = rb"step|iter|epoch|batch|update"
_SHORT_COUNTER = rb"(?:itr?|upd|e|epo?|round)(?:_?(?:n[a-z]{1,5}|id|idx|index|count))?(?![a-z])"
_COUNTER_OR_RATE = re.compile(
    rb"""0\]?\ *(?:/|of\ )|0,\ +0+\]                                    # `5/9`, `[1, 50]`
    |0[a-z]{0,2}.?(?:%b|%b)                                             # `5th epoch`
    |(?:(?:%b)[\w/.-]{0,80}(?:\ \w{1,40})?|(?<![a-z])%b)\W{0,80}0       # `step 5`, `it=5`
    |(?:_|per)s(?:ec|econd|ecs)?(?![a-z])                               # `images_sec`"""
    % ((_LONG_COUNTER, _SHORT_COUNTER) * 2),
    re.VERBOSE,
)
_SIGNS = (string.punctuation + string.digits).encode() + bytes(range(32))
TO_WORDS = bytes.maketrans(
    string.ascii_uppercase.encode() + _SIGNS, string.ascii_lowercase.encode() + b" " * len(_SIGNS)
)
_MAX_WORDS = 1 << 15


class _WordHints(dict[bytes, int]):
    """A cache that is looked up at the speed of a dict."""

    def __missing__(self, word: bytes) -> int:
        if len(self) >= _MAX_WORDS:
            self.clear()
        # An `e` is most often an exponent's.
        hints = WORD * (word != b"e")
        if _ANY.search(spaced := b" %b " % word):
            hints += sum(hint for hint, search in _SEARCHES if search(spaced))
        self[word] = hints
        return hints


_hints_of_word = _WordHints().__getitem__


def hints_of(shape: bytes) -> int:
    """The hints of a line whose digits are all 0."""
    words = shape.translate(TO_WORDS).split()
    return reduce(or_, set(map(_hints_of_word, words)), NUMBER * (ord("0") in shape))


def may_give_a_reading(shape: bytes, hints: int) -> bool:
    """For a line outside a record, where `lr` or `value` gives nothing without a counter."""
    may_be_header = hints & TITLE and b" 0" not in shape
    # A launcher's label, which opens with one of these signs, can be the step.
    if hints & READING or may_be_header or shape[0] in b" 0[" or not shape.isascii():
        return True
    return bool(_COUNTER_OR_RATE.search(shape.lower()))
