"""Scans text for tracebacks, launchers' reports, and lines that match a signature."""

import re
from dataclasses import dataclass, replace

from parsers.failures.finding import Finding
from parsers.failures.matching import LineOrigin, make_finding, match
from parsers.failures.signatures import ANY_EXCEPTION, TRIGGERS
from parsers.lines.prefixes import launcher_prefix
from parsers.lines.splitter import LineSplitter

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
    r"(?P<during>During handling of the above)|The above exception was the direct cause"
    r"|(?P<original>Original Traceback)"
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
class _ProcessOutput:
    """The scan's state for one process, whose lines may be interleaved with others'."""

    origin: LineOrigin
    previous: str = ""
    # In a traceback: its first line's number, its lines, and the text before it.
    began: int | None = None
    lines: tuple[str, ...] = ()
    lead_in: str = ""
    # After an exception: for how many more lines its message may go on, and how the next is chained to it.
    last: Finding | None = None
    message_lines: int = 0
    chained: re.Match[str] | None = None
    # In an entry of torchrun's table of failures.
    summary: Finding | None = None
    # After a crash, whose stack faulthandler prints among those of the other threads.
    crash: Finding | None = None


def first_trigger(data: bytes) -> int | None:
    """The offset of the first line that might give a finding."""
    lower = data.lower()
    found = [offset for offset in map(lower.find, _TRIGGERS) if offset >= 0]
    return data.rfind(b"\n", 0, min(found)) + 1 if found else None


def scan_failures(data: bytes, first_line: int = 1) -> list[Finding]:
    splitter, scan = LineSplitter(), _FailureScan()
    for lines, numbers in (splitter.feed(data), splitter.finish()):
        texts = [_shortened(line).decode("utf-8", "replace").rstrip() for line in lines]
        for text, number, following in zip(texts, numbers, [*texts[1:], ""], strict=False):
            scan.read(f"{text} {following}" if _WRAPPED.search(text) else text, number + first_line - 1)
    return scan.findings


def _shortened(line: bytes) -> bytes:
    """DeepSpeed gives the exit code after the whole command line."""
    return line if len(line) <= MAX_CHARACTERS else line[: MAX_CHARACTERS - 200] + b" ... " + line[-200:]


def _is_agents_attribute_error(text: str, lines: tuple[str, ...]) -> bool:
    frames = [line for line in lines if line.lstrip().startswith("File ")]
    return text.startswith("AttributeError") and bool(frames and _LAUNCHERS_FRAME.search(frames[-1]))


def _merge_chained(earlier: Finding, later: Finding, while_handling: bool) -> None:
    """Keep the first error with a known cause, or else the last, unless that is a lost peer in clean-up."""
    if earlier.cause == "exception" and not (while_handling and later.role == "victim"):
        earlier.role, earlier.cause, earlier.summary = later.role, later.cause, later.summary
        earlier.facts, earlier.code, earlier.local_rank = later.facts, later.code, later.local_rank
    earlier.text = "\n".join(f"{earlier.text}\n\n{later.text}".split("\n")[-TRACEBACK_LINES:])


class _FailureScan:
    """Reads lines in order, and collects their findings."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._outputs: dict[LineOrigin, _ProcessOutput] = {}
        # Composer's launcher and torch's `spawn` say which rank's output follows.
        self._section: int | None = None

    def read(self, line: str, number: int) -> None:
        origin, text = self._split(line)
        output = self._outputs.setdefault(origin, _ProcessOutput(origin))
        after_frame = output.began is not None and output.previous.startswith("  ")
        ends_traceback = after_frame and _ANY_CLASS.match(text)
        if section := _SECTION.match(text):
            self._section = int(section[2]) if section[1] == "Begin" else None
        elif spawned := _SPAWNED.match(text):
            self._section, output.message_lines = int(spawned[1]), 0
        elif field := _SUMMARY.match(text):
            self._read_summary(output, field, number)
        elif chained := _CHAINED.search(text):
            output.chained, output.message_lines = chained, 0
            output.began = number if chained["original"] else output.began
        elif _TRACEBACK in text:
            # What a logger prints after a level and a time is an error that the program has caught.
            output.lead_in = f"{output.previous} {text.partition(_TRACEBACK)[0]}"
            output.began, output.lines, output.message_lines = number, (f"{_TRACEBACK}:",), 0
        elif _EXCEPTION.match(text) or _WATCHDOG_DIED.search(text) or ends_traceback:
            self._read_exception(output, text, number)
        else:
            self._read_other(output, text, number)
        output.previous = text or output.previous

    def _split(self, line: str) -> tuple[LineOrigin, str]:
        # A progress bar leaves its line open, and the next print is appended to it.
        if "%||" in line and (joined := _AFTER_BAR.search(line, line.index("%||"))):
            line = line[: launcher_prefix(line).end] + line[joined.start() :]
        line = line[stamp.end() :] if (stamp := _STAMPED.match(line)) else line
        line = _REPEATED_MARK.sub(r"\1", line, count=1)
        prefix = launcher_prefix(line)
        spans = (prefix.rank, prefix.task, prefix.local_rank, prefix.host)
        rank, task, local, host = (line[slice(*span)] if span else None for span in spans)
        text = line[prefix.end :]
        if host and text.startswith("rank "):
            return LineOrigin(), line
        # Alone before an error, `[rank3]:` is torch's own mark, and not torchrun's for a role called rank.
        if rank is None and f"[rank{local}]:" in line[: prefix.end]:
            rank, local = local, None
        task_number, local_number = (int(each) if each else None for each in (task, local))
        host = host.removeprefix("slurmstepd-") if host else None
        origin = LineOrigin(int(rank) if rank else self._section, task_number, local_number, host)
        return origin, text.removeprefix(" ") if rank and not text.startswith("  File") else text

    def _read_summary(self, output: _ProcessOutput, row: re.Match[str], line: int) -> None:
        """torchrun's table of failures, in which one process takes several lines."""
        name, value, bracketed = row.groups()
        if name == "host":
            task = output.origin.task
            output.summary = Finding("exit", "", line, "", row.string, task=task, host=value, fatal=True)
        elif (entry := output.summary) and bracketed and re.fullmatch(r"-?\d{1,7}", value):
            entry.text += f"\n{row.string}"
            if name == "rank":
                entry.rank, entry.local_rank = int(value), int(bracketed)
            else:
                entry.code, entry.pid, entry.summary = int(value), int(bracketed), row.string.strip()
                self.findings.append(entry)
                output.summary = None

    def _read_exception(self, output: _ProcessOutput, text: str, number: int) -> None:
        last = output.last if output.message_lines and output.began is None else None
        if last and (text.startswith("nccl") or last.text.endswith("Last error:")):
            self._read_other(output, text, number)
            return
        began, lines, lead_in = output.began, output.lines, output.lead_in if output.began else ""
        earlier, chained = output.last if output.chained else None, output.chained
        output.began = output.chained = output.last = None
        output.lines, output.message_lines = (), 0
        if "ChildFailedError" in text or "ProcessRaisedException" in text or _HANDLED.search(lead_in):
            return
        if earlier and "signal: Terminated" in earlier.text:
            return
        found = match(text, in_exception=True) or (ANY_EXCEPTION, {})
        finding = make_finding(found, output.origin, text, began or number, "\n".join([*lines, text]))
        # torch marks only the tracebacks that end a process with its rank.
        finding.fatal |= not _EXCEPTION.match(text) if began is None else output.origin.rank is not None
        finding.fatal |= "what()" in text
        # A helper thread's error leaves the process alive, and a bare `Error:` is a script's own message.
        survivable = (began is None and text.startswith(("Error", "Exception"))) or _IN_THREAD.search(lead_in)
        if survivable and (finding.cause == "exception" or finding.role == "victim"):
            finding.role = "hint"
        # torchrun's agent runs none of the script, and fails like this when another node's agent leaves.
        elif finding.cause == "exception" and _is_agents_attribute_error(text, lines):
            finding.role, finding.cause = "victim", "rendezvous"
        if earlier and chained and earlier in self.findings[-50:]:
            _merge_chained(earlier, finding, while_handling=bool(chained["during"]))
            finding = earlier
        else:
            self.findings.append(finding)
        output.last, output.message_lines = finding, MESSAGE_LINES

    def _read_other(self, output: _ProcessOutput, text: str, number: int) -> None:
        crash, kept = output.crash, TRACEBACK_LINES // 4
        in_dump = crash and "Current thread" in crash.text
        in_message = output.message_lines and not _LOG_LINE.match(text)
        if crash and (text.startswith("Current thread") or (in_dump and text.startswith("  File"))):
            crash.text += f"\n{text}" * (crash.text.count("\n") < TRACEBACK_LINES)
        elif in_dump and not text:
            output.crash = None
        elif output.began is not None and text.startswith(" "):
            output.lines = (*output.lines[:kept], *output.lines[kept:][-2 * kept :], text)
        # Within an exception's message, running out of memory is that exception's cause and not a hint.
        elif (found := match(text, in_exception=False)) and not (in_message and found[0].cause == "gpu_oom"):
            self.findings.append(make_finding(found, output.origin, text, number, text))
            output.message_lines, output.crash = 0, self.findings[-1] if text.startswith("Fatal") else None
        elif _NATIVE_ERROR.match(text) and (found := match(text, True)) and found[0].cause in _GPU_FAULTS:
            self.findings.append(replace(make_finding(found, output.origin, text, number, text), fatal=True))
        elif in_message and (last := output.last):
            output.message_lines -= 1
            last.text += f"\n{text}"
            # NCCL gives the true reason on a later line, after "Last error:".
            vague = last.cause == "exception" or "NCCL" in last.summary.upper()
            if vague and (found := match(last.text[last.text.rfind(last.summary) :], in_exception=True)):
                last.role, last.cause, last.facts = found[0].role, found[0].cause, found[1]
        else:
            output.message_lines = 0
