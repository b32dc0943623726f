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
WORD, NUMBER, TRAINING, TITLE, STATEMENT = 1, 2, 4, 8, 16

# Each is searched for in a word: a run of letters, in lower case, and of bytes beyond ASCII.
_PATTERNS = {
    NUMBER: r"^(?:nan|inf|infinity)(?:ms)?$",
    TRAINING: r"loss|step|iter|epoch|batch|train|val|test|mem|vram|tok|nll|xent|mse|cost|^lr|lr$"
    r"|reward|episod|损失",
    # These can make a line without numbers a table's header, or the title of an evaluation.
    TITLE: rf"loss|^(?:{COUNTER_WORDS}|{EVAL_WORDS})$|验证|测试",
    STATEMENT: f"{SUBJECTS}|{ENDING_SUBJECTS}",
}
_SEARCHES = [(hint, re.compile(pattern.encode()).search) for hint, pattern in _PATTERNS.items()]
_ANY = re.compile("|".join(_PATTERNS.values()).encode())
_SIGNS = (string.punctuation + string.digits).encode() + bytes(range(32))
_TO_WORDS = bytes.maketrans(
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
        if _ANY.search(word):
            hints += sum(hint for hint, search in _SEARCHES if search(word))
        self[word] = hints
        return hints


_hints_of_word = _WordHints().__getitem__


def hints_of(shape: bytes) -> int:
    """The hints of a line whose digits are all 0."""
    words = shape.translate(_TO_WORDS).split()
    return reduce(or_, set(map(_hints_of_word, words)), NUMBER * (b"0" in shape))
