"""Writes the diagnosis for a root cause: its sentence, its host and its evidence."""

import signal
from collections.abc import Iterator

from dmon import words
from dmon.health.failure.advice import advice_for
from dmon.health.failure.causes import FROM_OUTSIDE, STOP_SIGNALS
from dmon.health.failure.evidence import FailureEvidence, RootCause, signal_of, with_role
from dmon.health.failure.rank_map import RankMap
from dmon.health.results import Diagnosis, Evidence
from parsers.failures.finding import Finding

# With these causes, the host that printed the error need not be the host at fault.
_NOTICED_ELSEWHERE = ("collective_timeout", "rendezvous", "loss_scale_collapse", "peer_lost")


def write_diagnosis(root: RootCause, failure: FailureEvidence, last_step: str | None) -> Diagnosis:
    ranks, rank_map, findings = root.ranks, failure.rank_map, failure.findings
    host = root.host or _host(root, rank_map)
    if root.of_job:
        who, note = "", ""
    elif ranks:
        everyone = "both ranks" if len(ranks) == 2 else f"all {len(ranks):,} ranks"
        who = everyone if len(ranks) == rank_map.world_size and len(ranks) > 1 else words.ranks_phrase(ranks)
        who, note = f"{who} ({host})" if host else who, _victims(ranks, findings)
    elif root.widespread:
        who, note = (
            f"several processes on {host}" if host else "several processes",
            " The log does not show their ranks.",
        )
    elif len(rank_map.ranks) == 1 and not host and not with_role(findings, "exit"):
        who, note = "the job", ""
    else:
        who, note = f"a process on {host}" if host else "a process", " The log does not show which rank."
    text = f"{who} {root.what}".lstrip() + ("" if root.what.endswith(("?", "!", "…")) else ".") + note
    message = f"After {last_step}, {text}" if last_step else words.sentence(text)
    advice, evidence = advice_for(root, host, failure.began), tuple(_evidence(root))
    return Diagnosis(root.cause, ranks[0] if len(ranks) == 1 else None, host, message, advice, evidence)


def ended_from_outside(finding: Finding, lost_host: str | None = None) -> RootCause:
    """For a job that the scheduler, a user or the loss of a node has ended."""
    sent = signal_of(finding) or finding.code
    by = f" by {signal.Signals(sent).name}" if sent in STOP_SIGNALS else ""
    by = " by Ctrl-C or SIGINT" if "KeyboardInterrupt" in finding.summary else by
    what, host = FROM_OUTSIDE[finding.cause] + by, None
    if finding.cause == "node_failure" and (host := finding.host or lost_host):
        what = f"node {host} failed"
    elif "evicted" in finding.facts:
        what, host = f"{f'pod {finding.host}' if finding.host else 'a pod'} was evicted", finding.host
    return RootCause(finding.cause, [], what, [finding], of_job=True, host=host)


def _evidence(root: RootCause) -> Iterator[Evidence]:
    for finding in root.findings:
        for each in filter(None, (finding, finding.chained)):
            yield Evidence(finding.file, each.line or None, each.text.rstrip())


def _host(root: RootCause, rank_map: RankMap) -> str | None:
    if root.cause in FROM_OUTSIDE or root.widespread:
        return None
    if root.cause == "collective_mismatch" and not root.ranks:
        return rank_map.host_of_all(rank_map.ranks)
    if (host := rank_map.host_of_all(root.ranks)) or len(root.ranks) > 1 or root.cause in _NOTICED_ELSEWHERE:
        return host
    return root.findings[0].host if root.findings[0].rank in (None, *root.ranks) else None


def _victims(culprits: list[int], findings: list[Finding]) -> str:
    down = {f.rank for f in findings if f.role in ("victim", "waiting") or f.cause == "ended_by_launcher"}
    down |= {each.rank for each in with_role(findings, "exit") if each.code}
    if not (count := len(down - {None, *culprits})):
        return ""
    return f" {words.counted(count, 'other rank')} went down with {'it' if len(culprits) == 1 else 'them'}."
