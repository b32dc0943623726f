"""Finds the rank at fault when ranks time out in a collective, or call different ones."""

import re
import signal
from collections import Counter
from functools import partial

from dmon import words
from dmon.health.failure.causes import ADVICE
from dmon.health.failure.evidence import FailureEvidence, RootCause, ranks_of, with_role
from dmon.health.failure.lost_peers import lost_host
from dmon.health.stacks import code_location
from parsers.failures.finding import Finding

_timeout, _mismatch = partial(RootCause, "collective_timeout"), partial(RootCause, "collective_mismatch")


def judge_timeout(waiting: list[Finding], findings: list[Finding], failure: FailureEvidence) -> RootCause:
    """The ranks that report a timeout are waiting, so the one at fault is missing or behind."""
    if named := next((each for each in waiting if "blamed" in each.facts), None):
        ranks = sorted({int(rank) for rank in re.findall(r"\d{1,7}", named.facts["blamed"])})
        return _timeout(ranks, "never joined a collective that the others waited in", [named])
    reports = {each.rank: each for each in reversed(waiting) if each.rank is not None}
    # Each process group counts its own collectives, so numbers far apart are not of one group.
    numbers = {rank: int(each.facts["seq"][:15]) for rank, each in reports.items() if "seq" in each.facts}
    distinct, lowest = set(numbers.values()), min(numbers.values(), default=0)
    if len(distinct) == 1 and (mismatch := judge_mismatch([reports[rank] for rank in numbers])):
        return mismatch
    dumps = {f.rank: f for f in findings if "enqueued" in f.facts and f.rank not in (None, *reports)}
    enqueued = {rank: int(each.facts["enqueued"][:15]) for rank, each in dumps.items()}
    # Further behind, it takes other ranks' counts to show that these are of the group that timed out.
    is_same_group = sum(0 <= count - lowest < 1000 for count in enqueued.values()) * 2 > len(enqueued)
    if late := [
        dumps[r] for r, count in enqueued.items() if count == lowest - 1 or (is_same_group and count < lowest)
    ]:
        return _timeout(ranks_of(late), f"never entered collective {lowest}", [late[0], waiting[0]])
    stuck = [each for each in waiting if "stuck" in each.facts]
    if len(ranks_of(stuck)) == 1 and stuck[0].rank not in numbers and len(numbers) > 1:
        return _timeout(
            ranks_of(stuck), "was stuck, with its watchdog, while the others waited", [stuck[0], waiting[-1]]
        )
    behind = [rank for rank, number in numbers.items() if number == lowest]
    if len(behind) == 1 and len(numbers) > 2 and len(distinct) == 2 and max(distinct) - lowest < 10:
        return _timeout(behind, f"fell behind the others at collective {lowest}", [reports[behind[0]]])
    # A rank that aborts has timed out too, even if its message is not in the log.
    aborted = ranks_of(each for each in with_role(findings, "exit") if each.code == -signal.SIGABRT)
    missing = sorted(set(failure.rank_map.ranks).difference(reports, aborted, dumps))
    together = len(missing) == 1 or failure.rank_map.is_one_node(missing)
    if reports and not failure.single_rank_log and len(missing) <= len(reports) and together:
        return _timeout(missing, "never reached a collective that the others waited in", waiting[:1])
    who = words.ranks_phrase(reports) if reports else "a rank"
    timed_out = partial(_timeout, [], findings=waiting[:1], of_job=True)
    if len(reports) < 2 or missing or dumps:
        host = lost_host(failure)
        rest = (
            f"while those on {host} were silent"
            if host
            else "and the log does not show which rank was missing"
        )
        return timed_out(what=f"{who} timed out in a collective, {rest}", host=host)
    if odd := _waits_elsewhere(reports):
        return odd
    if failure.rank_map.world_size != len(reports):
        rest = "The log does not show how many ranks the job has, so a higher one may be missing"
        return timed_out(what=f"{who} timed out in a collective. {rest}")
    if len(distinct) != 1 or len(numbers) < len(reports):
        what = f"{who} timed out, so none was missing, but they may have waited in different collectives"
        return timed_out(
            what=what, advice="Run again with TORCH_DISTRIBUTED_DEBUG=DETAIL, which compares them."
        )
    what = f"{who} timed out in a collective, all in the same one, so none was missing or behind"
    return timed_out(what=what, advice="Check the network and the GPUs; NCCL_DEBUG=INFO shows their errors.")


def _waits_elsewhere(reports: dict[int, Finding]) -> RootCause | None:
    """The one rank whose traceback ends at another line of the script than all the others' do."""
    places = {rank: code_location(each.text) for rank, each in reports.items()}
    counts = Counter(places.values()).most_common()
    if len(counts) != 2 or None in places.values() or not counts[0][1] > counts[1][1] == 1:
        return None
    usual, odd = (next(rank for rank in places if places[rank] == place) for place, _ in counts)
    what = f"waited {places[odd]} while the others waited {places[usual]}"
    return _timeout([odd], what, [reports[odd], reports[usual]], advice=ADVICE["collective_mismatch"])


def judge_mismatch(reports: list[Finding]) -> RootCause | None:
    """The minority is at fault, which need not include the rank that reported the mismatch."""
    calls = {each.rank: _call(each) for each in reports if each.facts.keys() & {"op", "parameters"}}
    # Sends and receives, and all-to-all exchanges, differ among ranks by design.
    if len(set(calls.values())) < 2 or re.search("SEND|RECV|COALESCED|ALLTOALL", " ".join(calls.values())):
        return None
    (usual, most), (_, next_most), *_ = Counter(calls.values()).most_common()
    odd = [each for each in reports if each.rank is not None and calls.get(each.rank, usual) != usual]
    if most == next_most or not odd:
        what = "the ranks called different collectives, and none is in the minority"
        return _mismatch([], what, reports[:2], of_job=True)
    what = f"called {calls[odd[0].rank]} where the others called {usual}"
    other = next(each for each in reports if calls.get(each.rank) == usual)
    return _mismatch(ranks_of(odd), what, [odd[0], other])


def _call(report: Finding) -> str:
    if "parameters" in report.facts:
        return f"DDP on {report.facts['parameters']} parameters"
    return report.facts["op"] + (f" of size {shape}" if (shape := report.facts.get("shape")) else "")
