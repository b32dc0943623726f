"""Finds the clues in a stretch of text: tracebacks, launchers' reports, and single telling lines."""

import re
from dataclasses import dataclass, replace

from parsers.clues.clue import Clue
from parsers.clues.matching import Who, has_trigger, make_clue, match
from parsers.clues.signatures import TRIGGERS, Signature
from parsers.lines import LineSplitter
from parsers.prefixes import launcher_prefix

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
_WATCHDOG_DIED = re.compile(r"watchdog thread terminated with exception: ")
_CHAINED = re.compile(
    r"During handling of the above|The above exception was the direct cause|Original Traceback"
)
# What Python prints ahead of an error that it has already dealt with.
_HANDLED = re.compile(r"Exception ignored|--- Logging error|\bWARN(?:ING)?\b|[Rr]etrying|Error in atexit")
_IN_THREAD = re.compile(r"Exception in thread")
_LOG_LINE = re.compile(
    r"\[?[IWEF]\d{3,4} |\[[WE] |\[?\d{4}-\d\d-\d\d|[A-Z]{4,8}:|srun:|slurmstepd|\S+:\d+:\d+ \[\d|terminate "
    r"|.{0,200}\d%\|"
)
_LAUNCHERS_FRAME = re.compile(r"torch/distributed/(?:launcher/api|elastic/(?:agent|rendezvous)/[\w/]+)\.py")
_GPU_FAULTS = ("hardware", "gpu_oom", "cuda_error")
_SUMMARY = re.compile(
    r" {1,4}(host|rank|exitcode) *: (-?[\w.-]{1,100})(?: \((?:local_rank|pid): (\d{1,9})\))?"
)
# MPI launchers spread one report over two lines.
_WRAPPED = re.compile(r"noticed that process rank|^= +RANK \d")
_SPAWNED = re.compile(r"-- Process (\d{1,7}) terminated with the following error")
# A time that a wrapper such as `ts` puts before every line, also those of a traceback.
_STAMPED = re.compile(
    r"\[?\d{4}-\d\d-\d\d[T ][\d:.,]{8,18}\]? (?:\| )?"
    r"(?=\[rank|Traceback|  |Fatal |[\w.]{1,200}(?:Error|Exception):)"
)
# torch adds its mark again each time that a process group is set up.
_REPEATED_MARK = re.compile(r"(\[rank\d{1,7}\]:)(?: ?\1)+")
_SECTION = re.compile(r"-+(Begin|End) global rank (\d{1,7}) STD")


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
            scan.read(
                f"{text} {following}" if _WRAPPED.search(text) else text,
                number + first_line - 1,
            )
    return scan.clues


def _shortened(line: bytes) -> bytes:
    """DeepSpeed gives the exit code after the whole command line."""
    return line if len(line) <= MAX_CHARACTERS else line[: MAX_CHARACTERS - 200] + b" ... " + line[-200:]


def _goes_on(voice: _Voice, signature: Signature, text: str) -> bool:
    """Within an exception's message, running out of memory is that exception's cause and no mere hint."""
    return bool(voice.message_lines) and signature.cause == "gpu_oom" and not _LOG_LINE.match(text)


def _is_launchers_slip(lines: tuple[str, ...], error: str) -> bool:
    frames = [line for line in lines if line.lstrip().startswith("File ")]
    return error.startswith("AttributeError") and bool(frames and _LAUNCHERS_FRAME.search(frames[-1]))


class _Scan:
    def __init__(self) -> None:
        self.clues: list[Clue] = []
        self._voices: dict[Who, _Voice] = {}
        # Composer's launcher and torch's `spawn` say whose output follows.
        self._section: int | None = None

    def read(self, line: str, number: int) -> None:
        who, text = self._split(line)
        voice = self._voices.setdefault(who, _Voice())
        if section := _SECTION.match(text):
            self._section = int(section[2]) if section[1] == "Begin" else None
        elif spawned := _SPAWNED.match(text):
            self._section, voice.message_lines = int(spawned[1]), 0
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

    def _split(self, line: str) -> tuple[Who, str]:
        # A progress bar leaves its line open, and the next words land on it.
        if "%||" in line and (joined := _AFTER_BAR.search(line, line.index("%||"))):
            line = line[: launcher_prefix(line).end] + line[joined.start() :]
        line = line[stamp.end() :] if (stamp := _STAMPED.match(line)) else line
        line = _REPEATED_MARK.sub(r"\1", line, count=1)
        prefix = launcher_prefix(line)
        spans = (prefix.rank, prefix.task, prefix.local_rank, prefix.host)
        rank, task, local, host = (line[slice(*span)] if span else None for span in spans)
        text = line[prefix.end :]
        if host and text.startswith("rank "):
            return Who(), line
        # Alone before an error, `[rank3]:` is torch's own mark, and not torchrun's for a role called rank.
        if rank is None and f"[rank{local}]:" in line[: prefix.end]:
            rank, local = local, None
        task_number, local_number = (int(each) if each else None for each in (task, local))
        host = host.removeprefix("slurmstepd-") if host else None
        who = Who(int(rank) if rank else self._section, task_number, local_number, host)
        return who, text.removeprefix(" ") if rank and not text.startswith("  File") else text

    def _ends_traceback(self, voice: _Voice, text: str) -> bool:
        return voice.began is not None and voice.previous.startswith("  ") and bool(_ANY_CLASS.match(text))

    def _read_summary(self, voice: _Voice, who: Who, field: re.Match[str], number: int) -> None:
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

    def _read_exception(self, voice: _Voice, who: Who, text: str, number: int) -> None:
        last = voice.last if voice.message_lines and voice.began is None else None
        if last and (text.startswith("nccl") or last.text.endswith("Last error:")):
            self._read_other(voice, who, text, number)
            return
        began, lines, heralded = voice.began, voice.lines, voice.heralded if voice.began else ""
        earlier, chained = voice.last, voice.chained
        voice.began, voice.lines, voice.chained, voice.last, voice.message_lines = None, (), None, None, 0
        if "ChildFailedError" in text or "ProcessRaisedException" in text or _HANDLED.search(heralded):
            return
        clue = make_clue(match(text, True), who, text, began or number, "\n".join([*lines, text]))
        # torch marks only the tracebacks that end a process with its rank.
        clue.fatal |= (
            (who.rank is not None and began is not None)
            or (not _EXCEPTION.match(text) and began is None)
            or "what()" in text
        )
        # A helper thread's error leaves the process alive, and `Error:` alone is just how a script talks.
        is_talk = began is None and text.startswith(("Error", "Exception"))
        if (clue.cause == "exception" or clue.role == "victim") and (is_talk or _IN_THREAD.search(heralded)):
            clue.role = "hint"
        # torchrun's agent runs none of the script, and trips when another node's agent leaves.
        if clue.role == "own" and clue.cause == "exception" and _is_launchers_slip(lines, text):
            clue.role, clue.cause = "victim", "rendezvous"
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

    def _read_other(self, voice: _Voice, who: Who, text: str, number: int) -> None:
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
        elif has_trigger(text) and (found := match(text, False)) and not _goes_on(voice, found[0], text):
            self.clues.append(make_clue(found, who, text, number, text))
            voice.message_lines, voice.crash = 0, self.clues[-1] if text.startswith("Fatal") else None
        elif _NATIVE_ERROR.match(text) and (found := match(text, True)) and found[0].cause in _GPU_FAULTS:
            self.clues.append(replace(make_clue(found, who, text, number, text), fatal=True))
        elif voice.message_lines and (last := voice.last) and not _LOG_LINE.match(text):
            voice.message_lines -= 1
            last.text += f"\n{text}"
            # NCCL gives the true reason on a later line, after "Last error:".
            vague = last.cause == "exception" or "NCCL" in last.summary.upper()
            if vague and (found := match(last.text[last.text.rfind(last.summary) :], True)):
                last.role, last.cause, last.facts = found[0].role, found[0].cause, found[1]
        else:
            voice.message_lines = 0
