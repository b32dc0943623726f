"""Finds the lines by which a program announces that it has ended."""

import re

from parsers.lines.prefixes import Span
from parsers.text.line.prose import SAMPLE_LABEL

_TRAINING = r"(?:(?:pre-?|post-?)?training|fine-?\ ?tuning)"
_KIND_OF_TRAINING = r"(?!(?:and|so|but|once|after|the|his|her|my|their|pre|of)\ )[a-z][\w-]{1,20}"
_OVER = r"(?:is\ |has\ |has\ been\ |was\ )?(?:now\ |successfully\ )?(?:completed?|finished|done|ended|over)"
# An announcement opens its message: only a logger's marks, or the end of another sentence, stand before it.
_OPENS = r"(?:^|(?<=[^a-z\s'\",])|(?<=info)|(?<=\.\.\.))\s*"
_ANY_ENDING = re.compile(r"done|finish|complet|ended|end of|\ over|training time")
_FINISHED = re.compile(
    rf"""{_OPENS}(?P<said>
        (?:(?:after|all|the)\ )?(?:{_KIND_OF_TRAINING}\ ){{0,2}}
        {_TRAINING}\ (?:run\ |loop\ |job\ |process\ )?{_OVER}
        |(?:successfully\ )?(?:finished|completed|done|end\ of|done\ with)\ (?:the\ |all\ )?{_TRAINING}
      )(?=\s*(?:$|[^\sa-z])|\ (?:successfully|in|at|with|after|took|and|total|best|final)\b)""",
    re.VERBOSE,
)
_CLOSING = re.compile(
    rf"""{_OPENS}(?P<said>(?:all\ )?(?:done|finished)
        |(?:job|run|script|experiment)\ {_OVER}(?:\ successfully)?
        |(?:total\ )?training\ time:?\ (?:\d{{1,3}}\ days?,\ )?\d{{1,3}}:\d\d:\d\d(?:\ \([\w\ ./]{{1,30}}\))?
      )[^a-z\d]*$""",
    re.VERBOSE,
)
# With these, the line speaks of a part of the training or of what comes next, or is a sample or code.
_NOT_THE_END = re.compile(
    r"epoch[ :#\[]*\d|fold|stage|phase|task|tokenizer|trial|round|client|warm|print|#.*[a-z].*['\"]"
    rf"|^\s*#(?!#)|\becho\b|\b(?:if|when|until|not yet)\b"
    r"|\b(?:starting|running|now (?:eval|valid|test)\w*|(?:evaluat|validat|test)ing)\b"
    rf"|{SAMPLE_LABEL}[a-z]"
)
# `Saving... done` and `loading: done` end something else.
_END_OF_A_TASK = re.compile(
    r"[a-z]ing\b(?<!training)(?<!logging)|[a-z] ?\.\.\.|sav|load|eval|valid|checkpoint"
)


def find_ending(lower: str) -> dict[str, Span]:
    """`finished` where a line says that the training is over, or `closing` for a bare word such as `Done.`"""
    if len(lower) > 400 or not _ANY_ENDING.search(lower):
        return {}
    if (found := _FINISHED.search(lower)) and not _NOT_THE_END.search(lower):
        return {"finished": found.span("said")}
    if (found := _CLOSING.search(lower)) and not _NOT_THE_END.search(lower):
        return {} if _END_OF_A_TASK.search(lower, 0, found.start("said")) else {"closing": found.span("said")}
    return {}
