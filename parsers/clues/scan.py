"""Finds the clues in a stretch of text: tracebacks, launchers' reports, and single telling lines."""

import math
import re
import signal
from dataclasses import dataclass, replace
from functools import cache

from parsers.clues.clue import Clue
from parsers.clues.signatures import SIGNATURES, TRIGGERS, Signature
from parsers.lines import LineSplitter
from parsers.prefixes import launcher_prefix
from parsers.timestamps import find_stamps, unix_time

# Every signature is decided within this many characters, which also bounds what a pattern can cost.
MAX_CHARACTERS = 1200
# An exception's message runs on for this many lines at most, and a traceback keeps this many.
MESSAGE_LINES, TRACEBACK_LINES = 7, 120

_TRIGGERS = tuple(trigger.encode() for trigger in TRIGGERS)
_TRACEBACK = "Traceback (most recent call last)"
# Processes that die together can print their classes' names back to back.
_EXCEPTION = re.compile(
    r"(?=[\w.]{0,200}(?:Error|Exception|Interrupt)(?::|$))(?:\w+\.)*[A-Z_]| {0,3}what\(\): "
)
_NATIVE_ERROR = re.compile(r"\[E\d{0,4} [^\]]{0,80}\.cpp:\d+\]")
_AFTER_BAR = re.compile(
    r"\[rank\d+\]:|Traceback \(most|slurmstepd|srun: |Fatal Python|Segmentation fault|Killed$"
)
_ANY_CLASS = re.compile(r"(?:[A-Za-z_]\w{0,60}\.){0,9}[A-Z]\w{0,80}(?:: |$)")
_WATCHDOG_DIED = re.compile(
    r"watchdog thread terminated with exception: |Process \d+ terminated with the following"
)
_CHAINED = re.compile(
    r"During handling of the above|The above exception was the direct cause|Original Traceback"
)
# What Python prints ahead of an error that it has already dealt with.
_HANDLED = re.compile(r"Exception ignored|--- Logging error|\bWARN(?:ING)?\b|[Rr]etrying|Error in atexit")
_IN_THREAD = re.compile(r"Exception in thread")
_LOG_LINE = re.compile(
    r"\[?[IWEF]\d{3,4} |\[[WE] |\[?\d{4}-\d\d-\d\d|[A-Z]{4,8}:|srun:|slurmstepd|\S+:\d+:\d+ \[\d|terminate "
)
_NCCL_LINE = re.compile(r"(?P<host>[A-Za-z0-9][\w.-]{0,80}):(?P<pid>\d{1,9}):\d+ \[\d+\] ")
# Only the default group's numbers are global ranks.
_OWN_RANK = re.compile(r"\[(?:PG (?:ID )?0 [^\]]{0,40}?)?Rank (\d{1,7})\]")
_GPU_FAULTS = ("hardware", "gpu_oom", "cuda_error")
_SUMMARY = re.compile(
    r" {1,4}(host|rank|exitcode) *: (-?[\w.-]{1,100})(?: \((?:local_rank|pid): (\d{1,9})\))?"
)
_SECTION = re.compile(r"-+(Begin|End) global rank (\d{1,7}) STD")
_SIGNAL_WORDS = {
    "Killed": "SIGKILL", "Terminated": "SIGTERM", "Aborted": "SIGABRT", "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS", "Illegal instruction": "SIGILL", "Floating point": "SIGFPE", "Interrupt": "SIGINT",
    "Hangup": "SIGHUP", "User defined signal": "SIGUSR1",
}  # fmt: skip


@dataclass(frozen=True)
class _Who:
    rank: int | None = None
    task: int | None = None
    local_rank: int | None = None
    host: str | None = None


@dataclass
class _Voice:
    """The lines of one process, which may be interleaved with others'."""

    previous: str = ""
    # The traceback that is being printed: its first line's number, its lines, and the line before it.
    began: int | None = None
    lines: tuple[str, ...] = ()
    heralded: str = ""
    # The last exception, for how many more lines its message may go on, and how the next is chained to it.
    last: Clue | None = None
    message_lines: int = 0
    chained: str | None = None
    summary: Clue | None = None
    # A crash, whose stack faulthandler prints after it, among those of the other threads.
    crash: Clue | None = None


def first_trigger(data: bytes) -> int | None:
    """The offset of the first line that might be a clue."""
    lower = data.lower()
    found = [offset for offset in map(lower.find, _TRIGGERS) if offset >= 0]
    return data.rfind(b"\n", 0, min(found)) + 1 if found else None


def find_clues(data: bytes, first_line: int = 1) -> list[Clue]:
    splitter, scan = LineSplitter(), _Scan()
    for lines, numbers in (splitter.feed(data), splitter.finish()):
        texts = [_shortened(line).decode("utf-8", "replace").rstrip() for line in lines]
        for text, number, following in zip(texts, numbers, [*texts[1:], ""], strict=False):
            # Open MPI wraps its report at 76 columns.
            scan.read(
                f"{text} {following}" if "noticed that process rank" in text else text,
                number + first_line - 1,
            )
    return scan.clues


def _shortened(line: bytes) -> bytes:
    """DeepSpeed gives the exit code after the whole command line."""
    return line if len(line) <= MAX_CHARACTERS else line[: MAX_CHARACTERS - 200] + b" ... " + line[-200:]


def signal_number(name: str | int) -> int | None:
    name = _SIGNAL_WORDS.get(str(name), str(name))
    return int(name) if name.isdecimal() else signal.Signals.__members__.get(name)


@cache
def _compiled() -> tuple[re.Pattern[str], list[tuple[Signature, re.Pattern[str]]]]:
    return re.compile("|".join(map(re.escape, TRIGGERS))), [
        (each, re.compile(each.pattern, re.M)) for each in SIGNATURES
    ]


def _match(text: str, in_exception: bool) -> tuple[Signature, dict[str, str]] | None:
    for signature, pattern in _compiled()[1]:
        if (in_exception or signature.alone) and (found := pattern.search(text)):
            return signature, {name: value for name, value in found.groupdict().items() if value}
    return None


class _Scan:
    def __init__(self) -> None:
        self.clues: list[Clue] = []
        self._voices: dict[_Who, _Voice] = {}
        # Composer's launcher prints each rank's output between two marks.
        self._section: int | None = None

    def read(self, line: str, number: int) -> None:
        who, text = self._split(line)
        voice = self._voices.setdefault(who, _Voice())
        if section := _SECTION.match(text):
            self._section = int(section[2]) if section[1] == "Begin" else None
        elif field := _SUMMARY.match(text):
            self._read_summary(voice, who, field, number)
        elif chained := _CHAINED.search(text):
            voice.chained, voice.message_lines = chained[0], 0
            voice.began = number if chained[0] == "Original Traceback" else voice.began
        elif _TRACEBACK in text:
            # What a logger prints after a level and a time is an error that the program has caught.
            heralded = f"{voice.previous} {text.partition(_TRACEBACK)[0]}"
            voice.began, voice.lines, voice.heralded, voice.message_lines = (
                number,
                (f"{_TRACEBACK}:",),
                heralded,
                0,
            )
        elif _EXCEPTION.match(text) or _WATCHDOG_DIED.search(text) or self._ends_traceback(voice, text):
            self._read_exception(voice, who, text, number)
        else:
            self._read_other(voice, who, text, number)
        voice.previous = text or voice.previous

    def _split(self, line: str) -> tuple[_Who, str]:
        # A progress bar leaves its line open, and the next words land on it.
        if "%||" in line and (joined := _AFTER_BAR.search(line, line.index("%||"))):
            line = line[: launcher_prefix(line).end] + line[joined.start() :]
        prefix = launcher_prefix(line)
        spans = (prefix.rank, prefix.task, prefix.local_rank, prefix.host)
        rank, task, local, host = (line[slice(*span)] if span else None for span in spans)
        text = line[prefix.end :]
        if host and text.startswith("rank "):
            return _Who(), line
        # Alone before an error, `[rank3]:` is torch's own mark, and not torchrun's for a role called rank.
        if rank is None and f"[rank{local}]:" in line[: prefix.end]:
            rank, local = local, None
        task_number, local_number = (int(each) if each else None for each in (task, local))
        host = host.removeprefix("slurmstepd-") if host else None
        who = _Who(int(rank) if rank else self._section, task_number, local_number, host)
        return who, text.removeprefix(" ") if rank and not text.startswith("  File") else text

    def _ends_traceback(self, voice: _Voice, text: str) -> bool:
        return voice.began is not None and voice.previous.startswith("  ") and bool(_ANY_CLASS.match(text))

    def _read_summary(self, voice: _Voice, who: _Who, field: re.Match[str], number: int) -> None:
        """torchrun's table of failures, in which one process takes several lines."""
        name, value, bracketed = field.groups()
        if name == "host":
            voice.summary = Clue("exit", "", number, "", field.string, task=who.task, host=value, fatal=True)
        elif voice.summary and bracketed and re.fullmatch(r"-?\d{1,7}", value):
            clue = voice.summary
            clue.text += f"\n{field.string}"
            if name == "rank":
                clue.rank, clue.local_rank = int(value), int(bracketed)
            else:
                clue.code, clue.pid, clue.summary, voice.summary = (
                    int(value),
                    int(bracketed),
                    field.string.strip(),
                    None,
                )
                self.clues.append(clue)

    def _read_exception(self, voice: _Voice, who: _Who, text: str, number: int) -> None:
        if voice.message_lines and voice.last and voice.began is None and text.startswith("nccl"):
            self._read_other(voice, who, text, number)
            return
        began, lines, heralded = voice.began, voice.lines, voice.heralded if voice.began else ""
        earlier, chained = voice.last, voice.chained
        voice.began, voice.lines, voice.chained, voice.last, voice.message_lines = None, (), None, None, 0
        if "ChildFailedError" in text or "ProcessRaisedException" in text or _HANDLED.search(heralded):
            return
        clue = _clue(_match(text, True), who, text, began or number, "\n".join([*lines, text]))
        # torch marks only the tracebacks that end a process with its rank.
        clue.fatal |= (
            (who.rank is not None and began is not None)
            or (not _EXCEPTION.match(text) and began is None)
            or "what()" in text
        )
        if clue.cause == "exception" and _IN_THREAD.search(heralded):
            clue.role = "hint"
        if "signal: Terminated" in "".join(earlier.text if earlier and chained else ""):
            return
        if earlier and chained and earlier in self.clues[-50:]:
            clue = self._chain(earlier, clue, chained)
        else:
            self.clues.append(clue)
        voice.last, voice.message_lines = clue, MESSAGE_LINES

    def _chain(self, earlier: Clue, later: Clue, how: str) -> Clue:
        """One clue for both.

        The first error with a known meaning is the cause, and else the last is shown.
        """
        tidying_up = how.startswith("During") and later.role == "victim" and earlier.cause == "exception"
        if earlier.cause == "exception" and not tidying_up:
            earlier.role, earlier.cause, earlier.summary, earlier.facts = (
                later.role,
                later.cause,
                later.summary,
                later.facts,
            )
            earlier.code, earlier.local_rank = later.code, later.local_rank
        earlier.text = "\n".join(f"{earlier.text}\n\n{later.text}".split("\n")[-TRACEBACK_LINES:])
        return earlier

    def _read_other(self, voice: _Voice, who: _Who, text: str, number: int) -> None:
        in_dump = voice.crash and "Current thread" in voice.crash.text
        if voice.crash and (text.startswith("Current thread") or (in_dump and text.startswith("  File"))):
            voice.crash.text += f"\n{text}" * (voice.crash.text.count("\n") < TRACEBACK_LINES)
        elif in_dump and not text:
            voice.crash = None
        elif voice.began is not None and text.startswith(" "):
            voice.lines = (
                *voice.lines[: TRACEBACK_LINES // 4],
                *voice.lines[TRACEBACK_LINES // 4 :][-TRACEBACK_LINES // 2 :],
                text,
            )
        elif _compiled()[0].search(text.lower()) and (found := _match(text, False)):
            self.clues.append(_clue(found, who, text, number, text))
            voice.message_lines, voice.crash = 0, self.clues[-1] if text.startswith("Fatal") else None
        elif _NATIVE_ERROR.match(text) and (found := _match(text, True)) and found[0].cause in _GPU_FAULTS:
            self.clues.append(replace(_clue(found, who, text, number, text), fatal=True))
        elif voice.message_lines and (last := voice.last) and not _LOG_LINE.match(text):
            voice.message_lines -= 1
            last.text += f"\n{text}"
            # NCCL gives the true reason on a later line, after "Last error:".
            vague = last.cause == "exception" or "NCCL" in last.summary.upper()
            if vague and (found := _match(last.text[last.text.rfind(last.summary) :], True)):
                last.role, last.cause, last.facts = found[0].role, found[0].cause, found[1]
        else:
            voice.message_lines = 0


def _clue(
    found: tuple[Signature, dict[str, str]] | None, who: _Who, summary: str, line: int, text: str
) -> Clue:
    facts = dict(found[1]) if found else {}

    def number(name: str) -> int | None:
        return int(facts.pop(name)[:12]) if name in facts else None

    clue = Clue(
        found[0].role if found else "own",
        found[0].cause if found else "exception",
        line,
        summary.strip(),
        text,
    )
    rank, task, local = number("rank"), number("task"), number("local")
    nccl, own = _NCCL_LINE.match(summary), _OWN_RANK.search(summary[:200])
    if clue.role == "exit":
        # A launcher speaks of another process, so its own line's marks say nothing of that one.
        who = replace(who, rank=None, local_rank=None)
    clue.rank = next(
        (each for each in (who.rank, rank, int(own[1]) if own else None) if each is not None), None
    )
    clue.task, clue.local_rank = (
        who.task if task is None else task,
        who.local_rank if local is None else local,
    )
    clue.host = facts.pop("host", None) or (nccl["host"] if nccl else who.host)
    clue.pid = number("pid") or (int(nccl["pid"]) if nccl else None)
    sent = signal_number(facts.pop("signal")) if "signal" in facts else None
    clue.code = -sent if sent else number("code")
    clue.fatal = bool(found and found[0].alone and clue.role != "hint")
    clue.facts, clue.time = facts, _time_of(summary)
    return clue


def _time_of(text: str) -> float | None:
    for stamp in find_stamps(text[:200]):
        if stamp.dated:
            time = unix_time(
                *(text[slice(*span)].encode() for span in (stamp.minute, stamp.second, stamp.zone))
            )
            return time if math.isfinite(time) else None
    return None
