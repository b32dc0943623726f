"""Scans text for tracebacks, launchers' reports, and lines that match a signature."""

import re
from dataclasses import dataclass, field, replace

from parsers.failures.finding import Finding
from parsers.failures.matching import has_trigger, make_finding, match
from parsers.failures.origins import LineOrigin, OriginReader
from parsers.failures.reports import TorchrunSummary, described_pod, is_pod_status, unwrapped
from parsers.failures.signatures import ANY_EXCEPTION, TRIGGERS
from parsers.failures.tracebacks import (
    is_dealt_with,
    is_in_thread,
    is_raised_by_agent,
    join_chained,
    join_inner,
    reach_of,
)
from parsers.lines.prefixes import rank_tag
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
_ANY_CLASS = re.compile(
    r"(?:(?:[A-Za-z_]\w{0,60}\.){0,9}[A-Z]\w{0,80}|(?:\w{1,60}\.){1,9}\w*(?:error|timeout))(?:: |$)"
)
_WATCHDOG_DIED = re.compile(r"watchdog thread terminated with exception: ")
_CHAINED = re.compile(
    r"(?P<during>During handling of the above)|The above exception was the direct cause"
    r"|(?P<original>Original Traceback)"
)
# A logger's line that goes with the traceback below it.
_ANNOUNCES = re.compile(r"\b(?:ERROR|CRITICAL|FATAL)\b")
# An error that only points to another one.
_SECONDARY = re.compile(r"(?i:see|check|inspect)\b.{0,40}(?:above|previous error|root cause)")
_LOG_LINE = re.compile(
    r"\[?[IWEF]\d{3,4} |\[[WE] |\[?\d{4}-\d\d-\d\d|[A-Z]{4,8}:|srun:|slurmstepd|\S+:\d+:\d+ \[\d|terminate "
    r"|.{0,200}\d%\||wandb:|[-=]{20}|\[\d+\]:$|.{0,200}\bloss\W{1,4}\d"
)
_GPU_FAULTS = ("hardware", "gpu_oom", "cuda_error")
# These say which process the frames and the error that follow are of.
_SPAWNED = re.compile(r"-- Process (\d{1,7}) terminated with the following error")
_SECTION = re.compile(r"-+(Begin|End) global rank (\d{1,7}) STD")
_RAY_TASK = re.compile(r"ray::\S{1,200} \(pid=(\d{1,9}), ip=([\d.]{7,15})")
_OF_RANK = re.compile(r"call last\): \(RANK (\d{1,7})\)")
_IN_SUMMARY = re.compile(r" {1,4}traceback *: ")
# Ray prints one copy of a line that several workers print.
_REPEATED = re.compile(r" ?\[repeated \d+x across cluster\].*")
# The worker that Ray's error is about: one that died, or one that it killed for lack of memory.
_RAY_PROCESS = re.compile(
    r"\spid: (?P<pid>\d{1,9})\s[^(]{0,200}\sip: (?P<ip>[\d.]{7,15})"
    r"|\(IP: (?P<node_ip>[\d.]{7,15}).{0,400}?pid=(?P<task_pid>\d{1,9})"
)


@dataclass
class _Traceback:
    """One whose error has not come yet."""

    line: int
    lead_in: str = ""
    lines: list[str] = field(default_factory=lambda: [f"{_TRACEBACK}:"])
    # The process whose error this is, where another one prints it.
    of: LineOrigin | None = None


@dataclass
class _ProcessOutput:
    """The scan's state for one process, whose lines may be interleaved with others'."""

    origin: LineOrigin
    previous: str = ""
    traceback: _Traceback | None = None
    # What a logger, such as vLLM's, or torchrun's summary puts before each line of a traceback.
    margin: re.Pattern[str] | None = None
    # After an exception: for how many more lines its message may go on, and how the next is chained to it.
    last: Finding | None = None
    message_lines: int = 0
    chained: re.Match[str] | None = None
    summary: TorchrunSummary = field(default_factory=TorchrunSummary)
    # The process whose traceback torch's `spawn` has announced, by its number on this node.
    spawned: int | None = None
    # After a crash, whose stack faulthandler prints among those of the other threads.
    crash: Finding | None = None

    @property
    def is_idle(self) -> bool:
        """No error is being read, to which the next line might belong."""
        return not (self.traceback or self.margin or self.message_lines or self.crash)


def first_trigger(data: bytes) -> int | None:
    """The offset of the first line that might give a finding."""
    lower = data.lower()
    found = [offset for offset in map(lower.find, _TRIGGERS) if offset >= 0]
    return data.rfind(b"\n", 0, min(found)) + 1 if found else None


def scan_failures(data: bytes, first_line: int = 1) -> list[Finding]:
    splitter, scan = LineSplitter(), _FailureScan()
    for lines, numbers in (splitter.feed(data), splitter.finish()):
        texts = [_shortened(line).decode("utf-8", "replace").rstrip() for line in lines]
        for index, number in enumerate(numbers):
            scan.read(unwrapped(texts, index), number + first_line - 1)
    return scan.findings


def _shortened(line: bytes) -> bytes:
    """DeepSpeed gives the exit code after the whole command line."""
    return line if len(line) <= MAX_CHARACTERS else line[: MAX_CHARACTERS - 200] + b" ... " + line[-200:]


def _margin(before: str) -> re.Pattern[str] | None:
    """Matches the same text with other numbers."""
    shape = r"\d+".join(map(re.escape, re.split(r"\d+", before.rstrip())))
    return re.compile(f"{shape}(?: |$)") if 0 < len(before.strip()) < 200 else None


class _FailureScan:
    """Reads lines in order, and collects their findings."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._origins = OriginReader()
        self._outputs: dict[LineOrigin, _ProcessOutput] = {}
        # Composer's launcher and kubectl say whose lines follow.
        self._section: int | None = None
        self._pod: str | None = None

    def read(self, line: str, number: int) -> None:
        origin, text = self._origins.split(line)
        if self._section is not None and origin.rank is None:
            origin = origin._replace(rank=self._section)
        if self._pod and is_pod_status(text):
            origin = origin._replace(host=self._pod)
        if (output := self._outputs.get(origin)) is None:
            output = self._outputs[origin] = _ProcessOutput(origin)
        # Running text. Every line that begins a report has a trigger word, a colon or an indent.
        if output.is_idle and text[:1].isalpha() and ":" not in text and not has_trigger(text):
            output.previous = text
            return
        if output.margin and not output.summary.is_row(text) and (margin := output.margin.match(text)):
            text = text[margin.end() :]
        elif text and output.traceback is None:
            output.margin = None
        repeated = _REPEATED.search(text) if origin.pid else None
        text, count = text[: repeated.start()] if repeated else text, len(self.findings)
        self._read_text(output, text, number)
        for finding in self.findings[count:] if repeated else ():
            finding.facts["repeated"] = "yes"
        output.previous = text or output.previous

    def _read_text(self, output: _ProcessOutput, text: str, number: int) -> None:
        after_frame = output.traceback is not None and output.previous.startswith("  ")
        if output.traceback and text.startswith(('  File "', "    ")) and _TRACEBACK not in text:
            self._read_other(output, text, number)
        elif section := _SECTION.match(text):
            self._section = int(section[2]) if section[1] == "Begin" else None
        elif spawned := _SPAWNED.match(text):
            output.spawned, output.message_lines = int(spawned[1]), 0
        elif pod := described_pod(text):
            self._pod = pod
        elif output.summary.is_row(text):
            output.margin, output.message_lines = None, 0
            self.findings += filter(None, [output.summary.read(text, output.origin.task, number)])
        elif chained := _CHAINED.search(text):
            output.chained, output.message_lines = chained, 0
            output.traceback = _Traceback(number) if chained["original"] else output.traceback
        elif _TRACEBACK in text:
            self._begin_traceback(output, text, number)
        elif task := _RAY_TASK.search(text):
            lead_in = "\n".join([outer.lead_in, *outer.lines]) if (outer := output.traceback) else ""
            actor = LineOrigin(host=task[2], pid=int(task[1]))
            output.traceback, output.message_lines = _Traceback(number, lead_in, [text], actor), 0
        elif (
            _EXCEPTION.match(text) or _WATCHDOG_DIED.search(text) or (after_frame and _ANY_CLASS.match(text))
        ):
            self._read_exception(output, text, number)
        else:
            self._read_other(output, text, number)

    def _begin_traceback(self, output: _ProcessOutput, text: str, number: int) -> None:
        before = text.partition(_TRACEBACK)[0]
        output.traceback, output.message_lines = _Traceback(number, f"{output.previous} {before}"), 0
        if output.spawned is not None:
            output.traceback.of = output.origin._replace(rank=None, local_rank=output.spawned, pid=None)
        elif _IN_SUMMARY.match(text):
            output.traceback.of, output.margin = output.summary.process, re.compile("  ")
        elif of_rank := _OF_RANK.search(text):
            # Every rank raises the error of a distributed checkpoint, and names those that had it.
            output.traceback.of = LineOrigin(int(of_rank[1]))
            if output.last and "CheckpointException" in output.last.summary:
                output.last.role, output.last.cause = "victim", "peer_lost"
        elif output.margin and output.margin.pattern == "  ":
            output.traceback.of = output.summary.process
        else:
            output.margin = _margin(before) or output.margin

    def _read_exception(self, output: _ProcessOutput, text: str, number: int) -> None:
        traceback, chained, earlier = output.traceback, output.chained, output.last
        in_message = earlier and output.message_lines and traceback is None
        if in_message and earlier and (text.startswith("nccl") or earlier.text.endswith("Last error:")):
            self._read_other(output, text, number)
            return
        output.traceback = output.chained = output.last = None
        output.message_lines = 0
        if "ChildFailedError" in text or "ProcessRaisedException" in text:
            return
        if chained and earlier and "signal: Terminated" in earlier.text:
            return
        finding = _error_finding(output.origin, traceback, text, number)
        if output.spawned is not None:
            finding.facts["spawned"], finding.fatal, output.spawned = "yes", True, None
        if not (chained and earlier and any(each is earlier for each in self.findings[-50:])):
            self.findings.append(earlier := finding)
        elif chained["original"]:
            join_inner(earlier, finding)
        else:
            join_chained(earlier, finding, while_handling=bool(chained["during"]))
        # Further lines are the message of the latest error, which matters only if that is the root.
        output.last, output.message_lines = earlier, MESSAGE_LINES * (earlier.summary == finding.summary)

    def _read_other(self, output: _ProcessOutput, text: str, number: int) -> None:
        crash, kept = output.crash, TRACEBACK_LINES // 4
        in_dump = crash and "most recent call first" in crash.text
        in_message = output.message_lines and not _LOG_LINE.match(text)
        if crash and (
            text.startswith(("Current thread", "Stack (")) or (in_dump and text.startswith("  File"))
        ):
            crash.text += f"\n{text}" * (crash.text.count("\n") < TRACEBACK_LINES)
        elif in_dump and not text:
            output.crash = None
        elif output.traceback and text.startswith(" "):
            output.traceback.lines.append(text)
            del output.traceback.lines[kept : -2 * kept]
        # Within an exception's message, running out of memory is that exception's cause and not a hint.
        elif (found := match(text, in_exception=False)) and not (in_message and found[0].cause == "gpu_oom"):
            self.findings.append(make_finding(found, output.origin, text, number, text))
            output.message_lines, output.crash = 0, self.findings[-1] if text.startswith("Fatal") else None
        elif _NATIVE_ERROR.match(text) and (found := match(text, True)) and found[0].cause in _GPU_FAULTS:
            self.findings.append(replace(make_finding(found, output.origin, text, number, text), fatal=True))
        elif in_message and output.last:
            output.message_lines -= 1
            _add_to_message(output.last, text)
        else:
            output.message_lines = 0


def _error_finding(origin: LineOrigin, traceback: _Traceback | None, text: str, number: int) -> Finding:
    found = match(text, in_exception=True) or (ANY_EXCEPTION, {})
    if traceback is None:
        finding = make_finding(found, origin, text, number, text)
        finding.fatal |= "what()" in text or not _EXCEPTION.match(text)
        # A bare `Error:` is a script's own message.
        survivable = text.startswith(("Error", "Exception"))
    else:
        whole = "\n".join([*traceback.lines, text])
        finding = make_finding(found, traceback.of or origin, text, traceback.line, whole)
        finding.relayed |= traceback.of is not None
        finding.reach = reach_of(traceback.lead_in + whole, traceback.lead_in)
        # torch marks only the tracebacks that end a process with its rank.
        finding.fatal |= origin.rank is not None or (traceback.of or origin).rank is not None
        if finding.reach == "uncaught" and origin.pid and origin.task is None and not finding.fatal:
            # Ray's workers raise their own errors in the driver. What one prints is of code that it ran.
            finding.reach = "unknown"
        if is_logged := _ANNOUNCES.search(traceback.lead_in):
            finding.facts["logged"] = "yes"
        tag = rank_tag(traceback.lead_in) if is_logged else None
        if tag and not tag["device"] and finding.rank is None and not finding.relayed:
            finding.rank = int(tag["number"])
        survivable = is_in_thread(whole, traceback.lead_in)
        if traceback.of is None and is_dealt_with(whole, traceback.lead_in, finding.reach):
            finding.role, finding.cause, finding.fatal = "hint", "exception", False
    if finding.cause == "exception" and _SECONDARY.search(text):
        finding.facts["secondary"] = "yes"
    if survivable and (finding.cause == "exception" or finding.role == "victim"):
        finding.role = "hint"
    # torchrun's agent fails like this when another node's agent leaves.
    elif (
        finding.cause == "exception"
        and text.startswith("AttributeError")
        and is_raised_by_agent(finding.text)
    ):
        finding.role, finding.cause = "victim", "rendezvous"
    return finding


def _add_to_message(error: Finding, text: str) -> None:
    """NCCL gives the true reason on a later line, after "Last error:", and so does Ray."""
    error.text += f"\n{text}"
    is_vague = error.cause in ("exception", "peer_lost") or "NCCL" in error.summary.upper()
    if error.role == "hint" or not (is_vague or error.cause == "host_oom"):
        return
    if is_vague and (found := match(error.text[error.text.rfind(error.summary) :], in_exception=True)):
        error.role, error.cause = found[0].role, found[0].cause
        error.facts |= found[1]
    if named := _RAY_PROCESS.search(error.text[error.text.rfind(error.summary) :]):
        pid = named["pid"] or named["task_pid"]
        process = LineOrigin(host=named["ip"] or named["node_ip"], pid=int(pid))
        if error.role == "victim":
            error.facts |= {"peer": process.host or "", "peer_pid": pid}
        else:
            error.rank, error.host, error.pid, error.relayed = None, process.host, process.pid, True
