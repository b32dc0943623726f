"""Puts a conclusion into words: the rank, the host, the evidence and the next step."""

import re
import signal

from dmon import words
from dmon.health.failure.causes import ADVICE, FROM_OUTSIDE
from dmon.health.failure.evidence import STOP_SIGNALS, Blame, FailureEvidence, signal_of
from dmon.health.findings import Diagnosis, Evidence
from parsers.failures.finding import Finding

# With these causes, the host that printed the evidence is only one that noticed.
_NOTICED_ELSEWHERE = ("collective_timeout", "rendezvous", "loss_scale_collapse", "peer_lost")


def told(blame: Blame, clues: list[Finding], failure: FailureEvidence) -> Diagnosis:
    ranks, host = blame.ranks, _host(blame, clues, failure)
    if blame.has_subject:
        text, note = blame.why, f" That peer is on {host}." if host and blame.cause == "peer_lost" else ""
    elif ranks:
        everyone = len(ranks) == failure.rank_map.world_size and len(ranks) > 1
        whole = "both ranks" if len(ranks) == 2 else f"all {len(ranks):,} ranks"
        who = whole if everyone else words.ranks_phrase(ranks)
        why = _of_many(blame.why) if len(ranks) > 1 else blame.why
        text = f"{who}{f' ({host})' if host else ''} {why}"
        note = _victims(ranks, clues)
    elif len(failure.rank_map.ranks) == 1 and not any(clue.role == "exit" for clue in clues):
        text, note = f"the job {blame.why}", ""
    elif blame.widespread:
        text, note = f"several processes {_of_many(blame.why)}", " The log does not tell their ranks."
    else:
        text, note = (
            f"a process{f' on {host}' if host else ''} {blame.why}",
            " The log does not tell which rank.",
        )
    advice = "Look in that rank's own output." if "no traceback" in blame.why else ADVICE[blame.cause]
    if blame.cause == "segfault" and "Current thread" in blame.clues[0].text:
        advice = "Check the native library that this code calls, and its version."
    rank = ranks[0] if len(ranks) == 1 else None
    return Diagnosis(
        blame.cause, rank, host, _sentence(text, failure) + note, advice, tuple(map(_evidence, blame.clues))
    )


def from_outside(clue: Finding, failure: FailureEvidence) -> Diagnosis:
    host = clue.host if clue.cause == "node_failure" else None
    sent = signal_of(clue) or clue.code
    by = f" by {signal.Signals(sent).name}" if sent in STOP_SIGNALS else ""
    by = " by Ctrl-C or SIGINT" if "KeyboardInterrupt" in clue.summary else by
    what = f"node {host} failed" if host else FROM_OUTSIDE[clue.cause] + by
    return Diagnosis(clue.cause, None, host, _sentence(what, failure), ADVICE[clue.cause], (_evidence(clue),))


def _of_many(why: str) -> str:
    return re.sub(r"^was ", "were ", why)


def _host(blame: Blame, clues: list[Finding], failure: FailureEvidence) -> str | None:
    rank_map = failure.rank_map
    hosts = {rank_map.host_of(rank) for rank in blame.ranks}
    if blame.cause == "peer_lost" and not blame.ranks:
        peers = {rank_map.host_named(clue.facts["peer"]) for clue in clues if "peer" in clue.facts}
        hosts = peers - {clue.host for clue in clues if clue.role == "victim"}
    elif blame.cause == "collective_mismatch" and not blame.ranks:
        hosts = {rank_map.host_of(rank) for rank in rank_map.ranks}
    elif hosts <= {None} and len(blame.ranks) <= 1 and blame.cause not in _NOTICED_ELSEWHERE:
        hosts = {clue.host for clue in blame.clues[:1] if clue.rank in (None, *blame.ranks)}
    return hosts.pop() if len(hosts) == 1 else None


def _victims(culprits: list[int], clues: list[Finding]) -> str:
    down = {
        clue.rank for clue in clues if clue.role in ("victim", "waiting") or clue.cause == "ended_by_launcher"
    }
    down |= {clue.rank for clue in clues if clue.role == "exit" and clue.code}
    if not (count := len(down - {None, *culprits})):
        return ""
    return f" {words.counted(count, 'other rank')} went down with {'it' if len(culprits) == 1 else 'them'}."


def _sentence(text: str, failure: FailureEvidence) -> str:
    text += "" if text.endswith(("?", "!", "…")) else "."
    return f"After {failure.reached}, {text}" if failure.reached else words.sentence(text)


def _evidence(clue: Finding) -> Evidence:
    return Evidence(clue.file, clue.line or None, clue.text.rstrip())
