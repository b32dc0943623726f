"""Picks the root cause among a failed job's errors and exits. docs/diagnosis.md lists the rules in order."""

import signal
from dataclasses import replace

from dmon.health.failure.causes import CRASH_SIGNALS, HAPPENED, STOP_SIGNALS
from dmon.health.failure.collectives import judge_timeout
from dmon.health.failure.effects import without_effects
from dmon.health.failure.evidence import (
    FailureEvidence,
    RootCause,
    are_on_several_hosts,
    follows,
    is_reported_late,
    ranks_of,
    signal_of,
    with_role,
)
from dmon.health.failure.lost_peers import judge_victims, lost_host, unreachable_nodes
from dmon.health.failure.messages import ended_from_outside, write_diagnosis
from dmon.health.failure.own_errors import judge_own_errors
from dmon.health.failure.quotes import QUOTED_CHARACTERS, quoted, with_detail
from dmon.health.results import Diagnosis
from parsers.failures.finding import Finding

# The vaguer causes that a hint of each cause explains. "" stands for a victim, a timeout or a bare exit.
_EXPLAINS = {
    "hardware": ("", "cuda_error", "segfault", "killed"),
    "host_oom": ("", "killed", "dataloader"),
    "gpu_oom": ("",),
    "dataloader": ("",),
    "segfault": ("",),
}
# A loss scaler at its minimum skips this many steps in a row only if it will never train again.
OVERFLOWS_AT_FLOOR = 5


def diagnose(failure: FailureEvidence, last_step: str | None) -> Diagnosis | None:
    """`last_step` is as in "step 1,200", or None for a job that died before its first."""
    findings = [failure.rank_map.with_global_rank(each) for each in failure.findings]
    failure = replace(failure, findings=findings + unreachable_nodes(findings))
    root = _root_cause(failure)
    return write_diagnosis(root, failure, last_step) if root else None


def _root_cause(failure: FailureEvidence) -> RootCause | None:
    findings = failure.findings
    outside = sorted(with_role(findings, "outside"), key=lambda f: (f.cause == "interrupted", f.host is None))
    causes = without_effects(findings, outside)
    waiting = with_role(causes, "waiting")
    before_timeout = [f for f in causes if is_reported_late(f) or not (waiting and follows(f, waiting[0]))]
    own, exits = with_role(before_timeout, "own"), with_role(before_timeout, "exit")
    stop = outside[0].cause if outside else None
    root = judge_own_errors(own, failure) or _crash_or_kill(exits, findings)
    if root is None and waiting and stop != "node_failure":
        root = judge_timeout(waiting, causes, failure)
    if root is None and stop in (None, "interrupted"):
        root = _silent_exit(causes, failure) or judge_victims(causes, failure)
        root = root or _bare_exit(with_role(causes, "exit"), findings)
    if root:
        return _explained_by_hint(root, failure)
    if outside:
        return ended_from_outside(outside[0], lost_host(failure) if stop == "node_failure" else None)
    if stopped := [each for each in with_role(findings, "exit") if signal_of(each) in STOP_SIGNALS]:
        return ended_from_outside(replace(stopped[0], cause="interrupted", summary=""))
    if len(overflows := [each for each in findings if "scale" in each.facts]) >= OVERFLOWS_AT_FLOOR:
        what = f"every step {HAPPENED['loss_scale_collapse']}"
        return RootCause("loss_scale_collapse", [], what, overflows[-1:], of_job=True)
    return None


def _crash_or_kill(exits: list[Finding], findings: list[Finding]) -> RootCause | None:
    """A crash in native code, or a SIGKILL that did not come from the launcher."""
    by_launcher = {
        (each.pid, each.host) for each in findings if each.cause == "ended_by_launcher" and each.pid
    }
    victims = set(ranks_of(with_role(findings, "victim", "waiting")))
    exits = [f for f in exits if not by_launcher & {(f.pid, f.host), (f.pid, None)} and f.rank not in victims]
    for cause, signals in (("segfault", CRASH_SIGNALS), ("killed", (signal.SIGKILL,))):
        if ended := [each for each in exits if signal_of(each) in signals]:
            name = f" ({signal.Signals(signal_of(ended[0]) or 0).name})" if cause == "segfault" else ""
            known = [each for each in ended if each.rank is not None]
            shown, widespread = known[-1:] or ended[:1], not known and are_on_several_hosts(ended)
            # MPICH names the process and its host in one message, and the signal in another.
            hosts = {each.host for each in exits if each.code is None and each.pid and not known}
            host = hosts.pop() if len(hosts) == 1 else None
            return RootCause(
                cause, ranks_of(known), HAPPENED[cause] + name, shown, widespread=widespread, host=host
            )
    return None


def _silent_exit(causes: list[Finding], failure: FailureEvidence) -> RootCause | None:
    """Among ranks that lost a peer, one that exited with a code and printed nothing."""
    victims = with_role(causes, "victim")
    ranks = {each.rank for each in victims}
    if not victims or (not failure.began and any(f.cause == "rendezvous" for f in victims)):
        return None
    others = [each for each in with_role(causes, "exit") if each.rank not in (None, *ranks)]
    others = [each for each in others if each.code and signal_of(each) in (None, signal.SIGABRT)]
    # A victim exits with 1 or aborts. Where one has no rank, only another code shows a rank to be none.
    if None in ranks:
        others = [each for each in others if each.code != 1 and signal_of(each) is None]
    # Where several are silent, their output is more likely missing from this log.
    return _bare_exit(others, []) if len(ranks_of(others)) == 1 else None


def _bare_exit(exits: list[Finding], findings: list[Finding]) -> RootCause | None:
    """A process that failed without an error that is known to have ended it."""
    exits = [f for f in exits if f.code != 0 and signal_of(f) not in (*STOP_SIGNALS, signal.SIGKILL)]
    if not exits:
        return None
    first = min(exits, key=lambda each: (each.rank is None, "of_job" in each.facts))
    how = "failed" if first.code is None else f"exited with code {first.code}"
    what = "aborted" if signal_of(first) == signal.SIGABRT else how
    of_job = "of_job" in first.facts
    what = f"Slurm reports that the job {what}" if of_job else what
    printed = [each for each in with_role(findings, "hint") if each.cause in ("exception", "peer_lost")]
    printed = [f for f in printed if first.rank is None or f.rank in (None, first.rank)]
    if printed:
        what += f". The last error before that is {quoted(printed[-1])}"
    else:
        what += ", and no error near the log's end says why"
    ranks = ranks_of(exits)
    widespread = not ranks and are_on_several_hosts(exits)
    return RootCause("exception", ranks, what, [first, *printed[-1:]], of_job, widespread)


def _explained_by_hint(root: RootCause, failure: FailureEvidence) -> RootCause:
    """A hint, such as the kernel's report of an OOM kill, replaces a vaguer cause."""
    is_bare_exit = root.cause == "exception" and root.findings[0].role == "exit"
    is_vague = is_bare_exit or root.cause in ("peer_lost", "collective_timeout")
    for cause, explains in _EXPLAINS.items():
        hints = [each for each in with_role(failure.findings, "hint") if each.cause == cause]
        if hints and ("" if is_vague else root.cause) in explains:
            elsewhere = {hints[0].host, failure.rank_map.host_of_all(root.ranks)} - {None}
            ranks = ranks_of(hints) or ([] if len(elsewhere) > 1 else root.ranks)
            what = with_detail(cause, hints[0].summary[-QUOTED_CHARACTERS:])
            widespread = not ranks and are_on_several_hosts(hints)
            return RootCause(cause, ranks, what, [hints[0], *root.findings], widespread=widespread)
    return root
