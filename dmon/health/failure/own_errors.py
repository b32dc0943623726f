"""Picks the first among the errors that processes raised themselves, and finds the ranks that had it."""

import re
import signal
from collections import defaultdict

from dmon import words
from dmon.health.failure.causes import HAPPENED, STOP_SIGNALS
from dmon.health.failure.collectives import judge_mismatch
from dmon.health.failure.evidence import (
    ERRORS,
    FailureEvidence,
    RootCause,
    are_on_several_hosts,
    follows,
    is_reported_late,
    ranks_of,
    signal_of,
    with_role,
)
from dmon.health.failure.quotes import what_happened
from dmon.health.failure.rank_map import same_host
from dmon.health.stacks import code_location, waits_in_collective
from parsers.failures.finding import Finding

# What a process pool or a cluster raises when one of its workers is killed.
LOST_A_CHILD = re.compile(r"abruptly|unexpectedly|SIGKILL|BrokenProcessPool|WorkerLost|BrokenPipe|EOFError")
_OF_OTHERS = re.compile(r"(?i)\b(?:ranks?|peers?|workers?|process(?:es)?|remote|barrier)\b")
# One process can print its traceback this often: through its logger, and again as it exits.
REPRINTS = 2


def judge_own_errors(own: list[Finding], failure: FailureEvidence) -> RootCause | None:
    if not own:
        return None
    own = _without_secondary(own)
    first = _first_error(own, failure.findings)
    cause = first.cause
    same = [
        f
        for f in own
        if f.cause == cause and (cause != "exception" or _without_numbers(f) == _without_numbers(first))
    ] or [first]
    if cause == "collective_mismatch":
        what = "the ranks' collectives do not match, and the log does not show which rank differs"
        return judge_mismatch(same) or RootCause(cause, [], what, [first], of_job=True)
    if cause == "loss_scale_collapse":
        # The ranks agree on an overflow, so all of them raise this.
        return RootCause(cause, [], f"the job {HAPPENED[cause]}", [first], of_job=True)
    ranks, widespread = ranks_of(same), _has_unmarked_copies(same)
    if widespread and len(ranks) == 1:
        ranks = []
    elif not ranks and not widespread and cause != "rendezvous":
        ranks = _by_elimination(same, failure)
    first = next((each for each in same if each.rank is not None), next((f for f in same if f.host), first))
    # In interleaved tracebacks without ranks, a frame may be another process's.
    agreed = bool(ranks) and len({code_location(each.text) for each in same}) == 1
    what = what_happened(first, with_place=len(ranks) == 1 or len(own) == 1 or agreed)
    if len(ranks) == 1 and (unseen := _may_share(first, ranks[0], failure)):
        others = words.sentence(words.ranks_phrase(unseen))
        what = f"rank {ranks[0]} {what}. {others} failed too, with no error shown, and may have had the same"
        return RootCause(cause, [], what, [first], of_job=True, widespread=True)
    host = None if first.host or len(ranks) > 1 else _host_of_first_exit(same, failure, widespread)
    return RootCause(cause, ranks, what, [first], widespread=widespread and not ranks, host=host)


def _host_of_first_exit(errors: list[Finding], failure: FailureEvidence, widespread: bool) -> str | None:
    """The one host on which something failed between these errors and the first of their victims'."""
    lost = with_role(failure.findings, "victim", "waiting")
    # Without a victim, many processes' error may be every host's, and one of them was merely the first.
    if (widespread and not lost) or errors[0].relayed or any(follows(errors[-1], each) for each in lost[:1]):
        return None
    exits = [
        f
        for f in _failed_by_itself(failure)
        if f.host and follows(f, errors[0]) and not (lost and follows(f, lost[0]))
    ]
    is_anothers = errors[0].rank is not None and any(f.rank not in (None, errors[0].rank) for f in exits)
    return exits[0].host if exits and not are_on_several_hosts(exits) and not is_anothers else None


def _without_numbers(error: Finding) -> str:
    return re.sub(r"\d+", "", error.summary)[:60]


def _precedence(error: Finding) -> int:
    return list(HAPPENED).index(error.cause)


def _without_secondary(own: list[Finding]) -> list[Finding]:
    """Leaves out errors that only tell of another's: those that say so, and the majority's beside one."""
    own = [each for each in own if "secondary" not in each.facts] or own
    groups = defaultdict(list)
    for each in own:
        groups[_without_numbers(each)].append(each)
    if len(groups) == 2:
        odd, usual = sorted(groups.values(), key=lambda errors: len(ranks_of(errors)))
        is_odd = len(ranks_of(odd)) == 1 < len(ranks_of(usual)) and odd[0].rank not in ranks_of(usual)
        tells_of_others = waits_in_collective(usual[0].text) or _OF_OTHERS.search(usual[0].summary)
        if is_odd and usual[0].cause == "exception" and tells_of_others:
            return odd
    return own


def _first_error(own: list[Finding], findings: list[Finding]) -> Finding:
    """The error from which the others follow."""
    # One that a process caught ended nothing, if another then went uncaught.
    if any(each.reach == "uncaught" for each in own):
        own = [each for each in own if each.reach != "caught" or each.fatal or each.cause != "exception"]
    firsts = list({each.file: each for each in reversed(own)}.values())[::-1]
    timed = all(each.time is not None and each.rank is not None for each in firsts)
    first = min(firsts, key=lambda each: (each.time or 0) if timed else _precedence(each))
    # A later line of the same process, or of no known one, may name the real cause of a vague first error.
    is_vague = first.cause in ("exception", "dataloader")
    lost_a_child = first.cause == "dataloader" or bool(LOST_A_CHILD.search(first.summary))

    def is_related(error: Finding) -> bool:
        explains = is_vague and (error.rank == first.rank or (lost_a_child and is_reported_late(error)))
        return error is first or error.cause == "hardware" or explains

    most_specific = min(filter(is_related, own), key=_precedence)
    if most_specific.cause == "exception" and "not been initialized" in most_specific.summary:
        return next((each for each in findings if each.cause == "rendezvous"), most_specific)
    return most_specific


def _has_unmarked_copies(errors: list[Finding]) -> bool:
    """Whether more processes had the error than the log gives ranks for."""
    if any("repeated" in each.facts for each in errors) or are_on_several_hosts(errors):
        return True
    unmarked = [
        f
        for f in errors
        if f.rank is None
        and not f.relayed
        and f.reach != "caught"
        and (f.text.startswith("Traceback") or not f.fatal)
    ]
    pids = {(each.host, each.pid) for each in errors if each.rank is None and each.pid and not each.fatal}
    return len(pids) > 1 or (not pids and len(unmarked) > REPRINTS)


def _failed_by_itself(failure: FailureEvidence) -> list[Finding]:
    return [each for each in with_role(failure.findings, "exit") if signal_of(each) not in STOP_SIGNALS]


def _may_share(error: Finding, rank: int, failure: FailureEvidence) -> list[int]:
    """The other ranks that ended as the one with the error did, while the log shows no error of theirs.

    Where only some ranks' output is kept, the rank whose copy is there is no more at fault than they are.
    """
    errors = with_role(failure.findings, *ERRORS)
    is_named_by_all = error.relayed and error.pid is None
    may_be_shared = error.text.startswith("Traceback") or error.cause == "nan_loss"
    if is_named_by_all or error.cause == "hardware" or not may_be_shared:
        return []
    if any(each.role != "own" for each in errors) and not failure.single_rank_log:
        return []
    exits = [each for each in _failed_by_itself(failure) if each.code == 1]
    unseen = sorted(set(ranks_of(exits)) - {rank, *ranks_of(errors)})
    # A rank that has no reason to be the one that prints, and that alone failed on its node, stands out.
    host_of = failure.rank_map.host_of
    is_alone = rank > 0 and not failure.single_rank_log and host_of(rank) not in map(host_of, unseen)
    return [] if is_alone else unseen


def _by_elimination(errors: list[Finding], failure: FailureEvidence) -> list[int]:
    """The rank of an error that has none: the only one that ended by itself, or that did not time out."""
    first, rank_map = errors[0], failure.rank_map
    if sum(each.text.startswith("Traceback") and each.file == first.file for each in errors) > 1:
        return []
    lost = with_role(failure.findings, "victim", "waiting")
    victims = set(ranks_of(lost))
    host = next((each.host for each in errors if each.host), None)
    exits = [
        each
        for each in _failed_by_itself(failure)
        if each.rank is not None and each.rank not in victims
        if first.task in (None, each.task) and (host is None or same_host(host, each.host))
        if None in (first.local_rank, each.local_rank) or first.local_rank == each.local_rank
        if not is_reported_late(first) or signal_of(each) == signal.SIGKILL
    ]
    exits = [each for each in exits if each.file == first.file] or exits
    # A process that has exited before any other printed an error is the one that printed this.
    if len(ranks_of(exits)) > 1 and lost:
        exits = [each for each in exits if follows(each, first) and follows(lost[0], each)]
    ranks = ranks_of(exits)
    if not ranks and host and all(map(rank_map.host_of, rank_map.ranks)):
        ranks = [rank for rank in rank_map.ranks_on(host) if rank not in victims]
    elif not ranks and victims and not failure.single_rank_log:
        ranks = [rank for rank in rank_map.ranks if rank not in victims]
    ranks = [rank for rank in ranks if rank_map.may_be_local(rank, first.local_rank)]
    return ranks if len(ranks) == 1 else []
