"""Picks the root cause among a failed job's errors and exits. docs/diagnosis.md lists the rules in order."""

import re
import signal
from dataclasses import replace

from dmon.health.failure.causes import HAPPENED, STOP_SIGNALS
from dmon.health.failure.collectives import judge_mismatch, judge_timeout
from dmon.health.failure.evidence import FailureEvidence, RootCause, ranks_of, signal_of, with_role
from dmon.health.failure.messages import ended_from_outside, write_diagnosis
from dmon.health.failure.rank_map import same_host
from dmon.health.results import Diagnosis
from dmon.health.stacks import code_location
from parsers.failures.finding import Finding

# The vaguer causes that a hint of each cause explains. "" stands for a victim, a timeout or a bare exit.
_EXPLAINS = {
    "hardware": ("", "cuda_error", "segfault", "killed"),
    "host_oom": ("", "killed", "dataloader"),
    "gpu_oom": ("",),
    "dataloader": ("",),
}
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
# A loss scaler at its minimum skips this many steps in a row only if it will never train again.
OVERFLOWS_AT_FLOOR = 5
_BEFORE_MESSAGE = re.compile(
    r"^.{0,200}(?:with exception|what\(\)|ProcessGroup abort): +|^(?:\w+\.)+(?=\w+: )"
)
# NCCL's first line is its own source file and version. The reason comes later, if at all.
_NCCL_REASON = re.compile(r"NCCL error(?s:.*?)\nLast error:\n(.+)")
# What a process pool or a cluster raises when one of its workers is killed.
_LOST_A_CHILD = re.compile(r"abruptly|unexpectedly|SIGKILL|BrokenProcessPool|WorkerLost|BrokenPipe|EOFError")
# The error's own text adds nothing to these causes.
_NOT_QUOTED = ("gpu_oom", "host_oom", "loss_scale_collapse")
# One process can print its traceback this often: through its logger, and again as it exits.
REPRINTS = 2
# The message quotes this much of an error's line.
QUOTED_CHARACTERS = 140


def diagnose(failure: FailureEvidence, last_step: str | None) -> Diagnosis | None:
    """`last_step` is as in "step 1,200", or None for a job that died before its first."""
    failure = replace(failure, findings=[failure.rank_map.with_global_rank(f) for f in failure.findings])
    root = _root_cause(failure)
    return write_diagnosis(root, failure, last_step) if root else None


def _root_cause(failure: FailureEvidence) -> RootCause | None:
    findings = failure.findings
    outside = sorted(with_role(findings, "outside"), key=lambda f: (f.cause == "interrupted", f.host is None))
    causes = [each for each in findings if not any(_is_effect(each, stop) for stop in outside)]
    waiting = with_role(causes, "waiting")
    before_timeout = [f for f in causes if _is_slurm_oom(f) or not (waiting and _follows(f, waiting[0]))]
    own, exits = with_role(before_timeout, "own"), with_role(before_timeout, "exit")
    stop = outside[0].cause if outside else None
    root = _own_error(own, failure) or _crash_or_kill(exits, findings)
    if root is None and waiting and stop != "node_failure":
        root = judge_timeout(waiting, causes, failure)
    if root is None and stop in (None, "interrupted"):
        root = _only_victims(causes, failure) or _bare_exit(with_role(causes, "exit"))
    if root:
        return _explained_by_hint(root, findings)
    if outside:
        return ended_from_outside(outside[0])
    if stopped := [each for each in with_role(findings, "exit") if signal_of(each) in STOP_SIGNALS]:
        return ended_from_outside(replace(stopped[0], cause="interrupted", summary=""))
    if len(overflows := [each for each in findings if "scale" in each.facts]) >= OVERFLOWS_AT_FLOOR:
        what = f"every step {HAPPENED['loss_scale_collapse']}"
        return RootCause("loss_scale_collapse", [], what, overflows[-1:], of_job=True)
    return None


def _follows(finding: Finding, other: Finding) -> bool:
    if finding.file == other.file:
        return finding.line > other.line
    return finding.time is not None and other.time is not None and finding.time > other.time


def _is_slurm_oom(error: Finding) -> bool:
    """Slurm reports an OOM kill only when the job step is over, however early it happened."""
    is_from_scheduler = re.search("srun|oom.kill|OOMKilled|memory limit", error.summary)
    return error.cause == "host_oom" and bool(is_from_scheduler)


def _is_effect(finding: Finding, stop: Finding) -> bool:
    """Whether the finding is a consequence of the job's being stopped from outside."""
    if stop.cause == "interrupted":
        return _follows(finding, stop) and not _is_slurm_oom(finding)
    # In another file with no times, a stated reason such as a time limit outranks all but a fatal error.
    unordered = finding.file != stop.file and None in (finding.time, stop.time)
    return _follows(finding, stop) or (unordered and not (finding.fatal and finding.role == "own"))


def _depth(error: Finding) -> int:
    return list(HAPPENED).index(error.cause)


def _first_error(own: list[Finding], findings: list[Finding]) -> Finding:
    """The error from which the others follow."""
    firsts = list({each.file: each for each in reversed(own)}.values())[::-1]
    timed = all(each.time is not None and each.rank is not None for each in firsts)
    first = min(firsts, key=lambda each: (each.time or 0) if timed else _depth(each))
    # A later line of the same process, or of no known one, may name the real cause of a vague first error.
    is_vague = first.cause in ("exception", "dataloader")
    lost_a_child = first.cause == "dataloader" or bool(_LOST_A_CHILD.search(first.summary))

    def is_related(error: Finding) -> bool:
        explains = is_vague and (error.rank == first.rank or (lost_a_child and _is_slurm_oom(error)))
        return error is first or error.cause == "hardware" or explains

    deepest = min(filter(is_related, own), key=_depth)
    if deepest.cause == "exception" and "not been initialized" in deepest.summary:
        return next((each for each in findings if each.cause == "rendezvous"), deepest)
    return deepest


def _own_error(own: list[Finding], failure: FailureEvidence) -> RootCause | None:
    """An error that a process raised itself, and not because it lost a peer."""
    if not own:
        return None
    first = _first_error(own, failure.findings)
    cause = first.cause
    same = [f for f in own if f.cause == cause and (cause != "exception" or _gist(f) == _gist(first))]
    same = same or [first]
    if cause == "collective_mismatch":
        what = "the ranks' collectives do not match, and the log does not show which rank differs"
        return judge_mismatch(same) or RootCause(cause, [], what, [first], of_job=True)
    ranks = ranks_of(same)
    if not ranks and cause not in ("rendezvous", "loss_scale_collapse"):
        ranks = _by_elimination(same, failure)
    first = next((each for each in same if each.rank is not None), next((f for f in same if f.host), first))
    what = f"raised {_quoted(first)}" if cause == "exception" else _happened(cause, _quoted(first))
    # In interleaved tracebacks without ranks, a frame may be another process's.
    location = code_location(first.text)
    agreed = bool(ranks) and all(code_location(each.text) == location for each in same)
    if cause in ("exception", "segfault") and location and (len(ranks) == 1 or len(own) == 1 or agreed):
        what = f"{what if cause == 'exception' else HAPPENED[cause]} {location}"
    tracebacks = sum(each.text.startswith("Traceback") for each in same)
    return RootCause(cause, ranks, what, [first], widespread=not ranks and tracebacks > REPRINTS)


def _happened(cause: str, detail: str) -> str:
    return HAPPENED[cause] + ("" if cause in _NOT_QUOTED else f" ({detail})")


def _quoted(error: Finding) -> str:
    text = re.sub(_BEFORE_MESSAGE, "", error.summary)
    if reason := _NCCL_REASON.search(error.text):
        text = f"an NCCL error: {reason[1].removeprefix('Error: ')}"
    return text[:QUOTED_CHARACTERS].rstrip(". ") + "…" * (len(text) > QUOTED_CHARACTERS)


def _gist(error: Finding) -> str:
    return re.sub(r"\d+", "", error.summary)[:60]


def _by_elimination(errors: list[Finding], failure: FailureEvidence) -> list[int]:
    """The rank of an error that has none: the only one that ended by itself, or that did not time out."""
    first, rank_map = errors[0], failure.rank_map
    if sum(each.text.startswith("Traceback") and each.file == first.file for each in errors) > 1:
        return []
    victims = set(ranks_of(with_role(failure.findings, "victim", "waiting")))
    exits = [each for each in with_role(failure.findings, "exit") if each.rank not in victims]
    exits = [f for f in exits if signal_of(f) not in STOP_SIGNALS and first.task in (None, f.task)]
    if _is_slurm_oom(first):
        exits = [each for each in exits if signal_of(each) == signal.SIGKILL]
    host = next((each.host for each in errors if each.host), None)
    ranks = ranks_of(each for each in exits if host is None or same_host(host, each.host))
    if not ranks and host and all(map(rank_map.host_of, rank_map.ranks)):
        ranks = rank_map.ranks_on(host)
    if not ranks and victims and not failure.single_rank_log:
        ranks = [rank for rank in rank_map.ranks if rank not in victims]
    return ranks if len(ranks) == 1 else []


def _crash_or_kill(exits: list[Finding], findings: list[Finding]) -> RootCause | None:
    """A crash in native code, or a SIGKILL that did not come from the launcher."""
    by_launcher = {each.pid for each in findings if each.cause == "ended_by_launcher"} - {None}
    victims = set(ranks_of(with_role(findings, "victim", "waiting")))
    exits = [each for each in exits if each.pid not in by_launcher and each.rank not in victims]
    for cause, signals in (("segfault", _CRASHES), ("killed", (signal.SIGKILL,))):
        if ended := [each for each in exits if signal_of(each) in signals]:
            name = f" ({signal.Signals(signal_of(ended[0]) or 0).name})" if cause == "segfault" else ""
            known = [each for each in ended if each.rank is not None]
            return RootCause(cause, ranks_of(known), HAPPENED[cause] + name, known[-1:] or ended[:1])
    return None


def _only_victims(causes: list[Finding], failure: FailureEvidence) -> RootCause | None:
    """For a log whose only errors are those of ranks that lost a peer."""
    if not (victims := with_role(causes, "victim")):
        return None
    if not failure.began and (first := next((each for each in victims if each.cause == "rendezvous"), None)):
        return RootCause("rendezvous", [], f"the rendezvous failed ({_quoted(first)})", [first], of_job=True)
    ranks = {each.rank for each in victims}
    if None not in ranks:
        others = [each for each in with_role(causes, "exit") if each.rank not in (None, *ranks)]
        if root := _bare_exit([each for each in others if each.code and not signal_of(each)]):
            return root
        missing = [rank for rank in failure.rank_map.ranks if rank not in ranks]
        if len(missing) == 1 and not failure.single_rank_log and failure.rank_map.world_size:
            what = "printed no error, but the others lost their connection to it"
            return RootCause("peer_lost", missing, what, victims[:1])
    what = "the ranks lost a peer whose own error is not in this log"
    return RootCause("peer_lost", [], what, victims[:1], of_job=True)


def _bare_exit(exits: list[Finding]) -> RootCause | None:
    """A process that failed without any error in this log."""
    exits = [f for f in exits if f.code != 0 and signal_of(f) not in (*STOP_SIGNALS, signal.SIGKILL)]
    if not exits:
        return None
    first = next((each for each in exits if each.rank is not None), exits[0])
    how = "failed" if first.code is None else f"exited with code {first.code}"
    what = f"{'aborted' if signal_of(first) == signal.SIGABRT else how}, with no traceback in this log"
    return RootCause("exception", ranks_of(exits), what, [first], advice="Look in that rank's own output.")


def _explained_by_hint(root: RootCause, findings: list[Finding]) -> RootCause:
    """A hint, such as the kernel's report of an OOM kill, replaces a vaguer cause."""
    is_bare_exit = root.cause == "exception" and root.findings[0].role == "exit"
    is_vague = is_bare_exit or root.cause in ("peer_lost", "collective_timeout")
    for cause, explains in _EXPLAINS.items():
        hints = [each for each in with_role(findings, "hint") if each.cause == cause]
        if hints and ("" if is_vague else root.cause) in explains:
            ranks = ranks_of(hints) or ([] if is_vague else root.ranks)
            what = _happened(cause, hints[0].summary[-QUOTED_CHARACTERS:])
            return RootCause(cause, ranks, what, [hints[0], *root.findings])
    return root
