"""Finds the rank or the host that left no error, from the errors of those that lost it."""

from dataclasses import replace

from dmon.health.failure.evidence import FailureEvidence, RootCause, ranks_of, with_role
from dmon.health.failure.quotes import quoted
from dmon.health.failure.rank_map import RankMap
from parsers.failures.finding import Finding

# ssh's own exit code, for a connection that it has lost.
_SSH_FAILED = 255


def judge_victims(causes: list[Finding], failure: FailureEvidence) -> RootCause | None:
    """For a log whose only errors are those of ranks that lost a peer."""
    if not (victims := with_role(causes, "victim")):
        return None
    if not failure.began and (first := next((each for each in victims if each.cause == "rendezvous"), None)):
        absent = sorted(set(failure.rank_map.ranks).difference(ranks_of(victims)))
        if len(absent) == 1 and len(ranks_of(victims)) > (1 if failure.rank_map.world_size else 2):
            return RootCause("rendezvous", absent, f"never came to the rendezvous ({quoted(first)})", [first])
        return RootCause("rendezvous", [], f"the rendezvous failed ({quoted(first)})", [first], of_job=True)
    rank_map = failure.rank_map
    if died := next((each for each in victims if "peer_pid" in each.facts), None):
        return _named_worker(died, rank_map)
    host = lost_host(failure)
    if all(each.rank is not None for each in victims) and not failure.single_rank_log and rank_map.world_size:
        missing = sorted(set(rank_map.ranks).difference(ranks_of(victims)))
        # The launcher stops the ranks that have not yet noticed, so those were still there.
        stopped = {each.rank for each in failure.findings if each.cause == "ended_by_launcher"}
        gone = missing if len(missing) == 1 else [rank for rank in missing if rank not in stopped]
        if len(gone) == 1 and host in (None, rank_map.host_of(gone[0]) or host):
            what = "printed no error, but the others lost their connection to it"
            return RootCause("peer_lost", gone, what, victims[:1], host=host)
    what = "the ranks lost a peer whose own error is not in this log"
    if peers := [host] if host else sorted({each.facts["peer"] for each in victims if "peer" in each.facts}):
        what += f". That peer is on {host}" if host else f". Their errors name {', '.join(peers[:3])}"
    return RootCause("peer_lost", [], what, victims[:1], of_job=True, host=host)


def _named_worker(error: Finding, rank_map: RankMap) -> RootCause:
    """Ray's driver gives the pid and the address of a worker that it has lost."""
    pid, address = int(error.facts["peer_pid"]), error.facts["peer"]
    host = rank_map.host_named(address) or address
    if (rank := rank_map.rank_of_pid(pid, host)) is not None:
        return RootCause("peer_lost", [rank], "died without printing an error", [error], host=host)
    what = f"the worker with pid {pid} on {host} died without printing an error"
    return RootCause("peer_lost", [], what, [error], of_job=True, host=host)


def lost_host(failure: FailureEvidence) -> str | None:
    """The one host that lost no peer itself, among those that errors name as lost, or else among all."""
    findings, rank_map = failure.findings, failure.rank_map
    reports = with_role(findings, "victim", "waiting")
    reporting = {each.host for each in reports}
    named = {rank_map.host_named(each.facts["peer"]) for each in findings if "peer" in each.facts}
    if peers := named - reporting - {None}:
        return peers.pop() if len(peers) == 1 else None
    if hub := _in_every_broken_link(reports, rank_map):
        return hub
    hosts = set(map(rank_map.host_of, rank_map.ranks))
    silent = (
        hosts - reporting - {each.host for each in findings if each.role == "exit" and each.rank is not None}
    )
    # Of two nodes, this may be the log of only one.
    is_whole = None not in hosts | reporting and len(reporting) > 1
    return silent.pop() if len(silent) == 1 and is_whole else None


def _in_every_broken_link(reports: list[Finding], rank_map: RankMap) -> str | None:
    """A host whose own link is down loses all its peers, while the others lose only that host."""
    links = {(each.host, rank_map.host_named(each.facts["peer"])) for each in reports if "peer" in each.facts}
    shared = set.intersection(*map(set, links)) if links else set()
    hub = shared.pop() if len(shared) == 1 else None
    return hub if len({host for host, peer in links if peer == hub != host}) > 1 else None


def unreachable_nodes(findings: list[Finding]) -> list[Finding]:
    """pdsh's reports on nodes that it has lost, whose launcher printed nothing more, as findings of that."""
    lost = [each for each in findings if "ssh" in each.facts and each.code == _SSH_FAILED]
    heard_from = {each.host for each in findings if "ssh" not in each.facts}
    return [
        replace(f, role="outside", cause="node_failure", code=None) for f in lost if f.host not in heard_from
    ]
