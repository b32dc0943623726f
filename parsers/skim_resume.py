"""What the ends of a printed log say of the job before it and of its own end, without parsing them."""

import re
from itertools import islice
from typing import NamedTuple

from parsers.checkpoint_step import NAMED_STEP
from parsers.vocabulary import COUNTER_WORDS

_RESUME_WORD = re.compile(r"resum(?:ed|ing)|restor(?:ed|ing)|continuing training|load(?:ed|ing)")
_ABOUT_STATE = re.compile(r"resum|continuing|checkpoint(?! shards)|ckpt")
_NO_RESUME = re.compile(r"\b(?:not|no|cannot|unable|failed|none|false|scratch|pretrained)\b(?![\w./-]*/)")
_PATH = re.compile(r"[\w.~+@=-]*(?:/[\w.~+@=-]+)+|[\w+@=.-]+\.(?:pth?|ckpt)\b")
_STEP = re.compile(NAMED_STEP + r"|(?:checkpoint|ckpt)[_-](\d{1,12})(?!\w)")
_BAD_END = re.compile(
    rb"CANCELLED AT|DUE TO |Traceback \(most recent|\w(?:Error|Interrupt)\b|srun: error|oom[-_]kill"
    rb"|\b(?:Killed|Terminated|Segmentation fault|SIGTERM|[Pp]reempt)"
)
_OUTPUT_FOLDER = re.compile(
    r"(?:(?:output|out|log|logging|save|run|work|tb|tensorboard)[_ -]?(?:dir(?:ectory)?|folder|path)['\"]?"
    r" {0,60}(?:[:=]|\.{3,80})? {0,4}|(?:logging|writing|saving)(?: \w+){0,2} to:? )['\"]?([\w./~+@=-]+)",
    re.IGNORECASE,
)
# The number beside a counter's name on a line with a loss, or else the count of a progress bar.
_COUNT = re.compile(rf"(?:{COUNTER_WORDS})\W{{1,12}}(\d[\d,]{{0,15}})".encode())
_BAR_COUNT = re.compile(rb"\| *([1-9]\d{0,12})/(\d+) \[")
_LINE_CHARS, _LAST_BYTES, _LINES_TRIED = 600, 8 << 10, 4


class Resume(NamedTuple):
    """What a job says of the checkpoint that it starts from."""

    step: int | None
    path: str | None
    # False where it only loads one, as a fine-tune does too.
    is_stated: bool


def find_resume(head: bytes) -> Resume | None:
    text = head.decode("latin-1")
    lower = text.lower()
    step, path, is_stated, is_found = None, None, False, False
    for word in _RESUME_WORD.finditer(lower):
        start = word.start()
        # A few letters before the word may deny it.
        before = lower[max(start - 12, 0) : start].rpartition("\n")[2]
        line = before + lower[start : start + _LINE_CHARS].partition("\n")[0]
        if _ABOUT_STATE.search(line) and not _NO_RESUME.search(line):
            is_found, is_stated = True, is_stated or not word[0].startswith("load")
            if step is None and (count := _STEP.search(line)):
                step = int((count[1] or count[2]).replace(",", ""))
            if path is None and (named := _PATH.search(text[start : start + _LINE_CHARS].partition("\n")[0])):
                path = named[0].rstrip(".")
    return Resume(step, path, is_stated) if is_found else None


def ends_badly(tail: bytes) -> bool:
    """Whether an error, or a message of the scheduler's, follows the last loss."""
    return bool(_BAD_END.search(tail[-_LAST_BYTES:])) and not re.search(
        rb"loss\W{1,6}\d", _BAD_END.split(tail[-_LAST_BYTES:])[-1]
    )


def folders_named(head: bytes) -> frozenset[str]:
    """Those to which the job says that it writes."""
    text = head.decode("latin-1")
    starts = (word.start() for word in re.finditer(r"dir|folder|path| to[ :]", text.lower()))
    found = (_OUTPUT_FOLDER.search(text, max(start - 40, 0), start + 300) for start in starts)
    return frozenset(each[1].rstrip("./") for each in found if each) - {""}


def may_begin_late(head: bytes) -> bool | None:
    """Whether the log speaks of a resume, or its first step is far higher than the distance to its second.

    None if these bytes do not show two steps.
    """
    if find_resume(head):
        return True
    lower = head.lower()
    counts = (_COUNT.search(line) for line in lower.splitlines() if b"loss" in line)
    found = [count[1] for count in islice(counts, _LINES_TRIED) if count]
    if not found and (bars := _BAR_COUNT.findall(lower)):
        # Those of loading the model and the data come before that of training.
        found = [count for count, total in bars if total == bars[-1][1]][:_LINES_TRIED]
    steps = sorted({int(each.replace(b",", b"")) for each in found})
    return steps[0] > 2 * (steps[1] - steps[0]) if len(steps) > 1 else None
