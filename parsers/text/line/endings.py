"""Finds the lines by which a program announces that it has ended."""

import re

from parsers.lines.prefixes import Span
from parsers.text.line.prose import SAMPLE_LABEL

_MAX_LENGTH = 400
_TRAINING = r"(?:(?:pre-?|post-?)?training|fine-?\ ?tuning)"
_KIND_OF_TRAINING = r"(?!(?:and|so|but|once|after|the|his|her|my|their|pre|of)\ )[a-z][\w-]{1,20}"
_OVER = r"(?:is\ |has\ |has\ been\ |was\ )?(?:now\ |successfully\ )?(?:completed?|finished|done|ended|over)"
# An announcement opens its message: only a logger's marks, or the end of another sentence, stand before it.
_OPENS = r"(?:^|(?<=[^a-z\s'\",])|(?<=info)|(?<=\.\.\.))\s*"
# Each ending has a word in which one of these is found. A space stands for the word's end.
ENDING_SUBJECTS = "training|tuning|job |run |script |experiment |done |finished |best |final "
_ANY_ENDING = re.compile(
    r"done|finish|complet|ended|end of|\ over|training time|best metric|final|exit|stop"
    r"|fail|crash|abort|died|interrupt|cancel|terminat|killed|preempt"
)
_JOB = (
    rf"(?:the\ )?(?:(?:{_KIND_OF_TRAINING}\ )?{_TRAINING}(?:\ (?:run|loop|job|process|script))?"
    r"|job|run|script)"
)
_WAS = r"(?:\ \d{1,12})?\ (?:has\ |was\ |has\ been\ )?"
_ENDS = r"(?:completed?|finished|done|ended|exited|terminated|stopped|failed)"
# With a value after it, the word is a setting's or a tally's name.
_CLAUSE_ENDS = (
    r"(?!\ ?[:=]\ ?(?:\d{1,9}\s*(?:$|[,|])|true|false|none))"
    r"(?=\s*(?:$|[^\sa-z])|\ (?:with|at|after|by|due|because|on|in|early|unexpectedly)\b)"
)
# The code is a group of its own, since lines that differ only in their digits share one analysis.
_EXIT_CODE = re.compile(
    rf"""{_OPENS}{_JOB}(?P<said>{_WAS}{_ENDS})?(?:[^a-z]{{1,4}}|\ (?:with|at|in|after)\ .{{0,60}}?)
        (?:(?:exit|return)[\ _]?(?:code|status)|(?<=with\ )(?:code|status)|\brc)[\ :=]{{1,3}}
        (?P<code>-?\d{{1,3}})(?![\w.]\d)""",
    re.VERBOSE,
)
_FAILED = re.compile(
    rf"""{_OPENS}{_JOB}{_WAS}(?:failed(?:\ to\ (?:complete|finish))?|crashed|died|aborted(?!\ by)
        |did\ not\ (?:complete|finish)(?:\ successfully)?
        |{_ENDS}[\ ,(]{{1,2}}(?:abnormally|unsuccessfully
          |(?:with|due\ to|because\ of)\ (?:an?\ |some\ )?(?:error|failure|exception)s?(?!\ rate|[\ :=]+\d)
        )){_CLAUSE_ENDS}""",
    re.VERBOSE,
)
_STOPPED = re.compile(
    rf"""{_OPENS}{_JOB}{_WAS}(?:interrupted|cancell?ed|killed|preempted
        |(?:stopped|terminated|aborted)(?=\ by\ (?:the\ |a\ )?(?:user|sig|keyboard))){_CLAUSE_ENDS}""",
    re.VERBOSE,
)
# With these, the job outlives its trouble, or the line is a sample or code.
_GOES_ON = re.compile(
    r"retry|retri|restart|resuming|requeu|skip|continuing|fall(?:ing)? ?back|fold|trial"
    rf"|print|^\s*#(?!#)|\becho\b|{SAMPLE_LABEL}[a-z]"
)
# Before the word for the trouble, these make it a condition or a side task's.
_NOT_THE_JOB = re.compile(
    r"\b(?:if|when|unless|previous|last|prior|no|check|hook|(?:worker|attempt) \d+)\b"
    r"|eval|valid|upload|sync|export"
)
# Printed at the end by some programs, and after each epoch by others.
_SUMMARY = re.compile(rf"{_OPENS}(?:(?:total )?training time|best metric):? \d")
_FINAL_SAVE = re.compile(
    r"\bsav(?:ed|ing)\b.{0,300}[ /]final(?:[ _](?:model|checkpoint)|/)|final model saved"
)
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
    """Where a line says how the job ended: `finished`, `failed`, `stopped` or its `exit_code`.

    Or where it only hints at an end: `closing` for a bare word such as `Done.`, `summary` and `final_save`.
    """
    if not _ANY_ENDING.search(lower, 0, _MAX_LENGTH):
        return {}
    if trouble := _find_trouble(lower[:_MAX_LENGTH]):
        end = min(end for _, end in trouble.values())
        return {} if _GOES_ON.search(lower, 0, _MAX_LENGTH) or _NOT_THE_JOB.search(lower, 0, end) else trouble
    if len(lower) > _MAX_LENGTH:
        return {}
    if (found := _FINISHED.search(lower)) and not _NOT_THE_END.search(lower):
        return {"finished": found.span("said")}
    if (found := _CLOSING.search(lower)) and not _NOT_THE_END.search(lower):
        return {} if _END_OF_A_TASK.search(lower, 0, found.start("said")) else {"closing": found.span("said")}
    hints = {"summary": _SUMMARY.search(lower), "final_save": _FINAL_SAVE.search(lower)}
    return {name: found.span() for name, found in hints.items() if found}


def _find_trouble(lower: str) -> dict[str, Span]:
    if found := _EXIT_CODE.search(lower):
        claims_success = found["said"] and not re.search("fail|termin|stop", found["said"])
        is_the_end = claims_success and not _NOT_THE_END.search(lower)
        return {"exit_code": found.span("code")} | ({"finished": found.span("said")} if is_the_end else {})
    troubles = {"failed": _FAILED.search(lower), "stopped": _STOPPED.search(lower)}
    return {name: found.span() for name, found in troubles.items() if found}
