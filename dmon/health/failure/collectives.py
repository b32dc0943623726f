"""Who is at fault when ranks time out in a collective, or disagree on one."""

import re
import signal
from collections import Counter

from dmon import words
from dmon.health.failure.evidence import Blame
from dmon.health.failure.rank_map import RankMap
from parsers.failures.finding import Finding


def judge_timeout(
    waiting: list[Finding], clues: list[Finding], rank_map: RankMap, single_rank_log: bool
) -> Blame:
    """Those who report are waiting. `single_rank_log` says that only one rank's output was kept."""
    if named := next((clue for clue in waiting if "blamed" in clue.facts), None):
        ranks = sorted({int(rank) for rank in re.findall(r"\d{1,7}", named.facts["blamed"])})
        return Blame(
            "collective_timeout", ranks, "never joined a collective that the others waited in", [named]
        )
    reports = {clue.rank: clue for clue in reversed(waiting) if clue.rank is not None}
    numbered = {rank: clue for rank, clue in reports.items() if "seq" in clue.facts}
    # Each group counts its own collectives, so numbers far apart are not of one group.
    numbers = {rank: int(clue.facts["seq"][:15]) for rank, clue in numbered.items()}
    if len(set(numbers.values())) == 1 and (mismatch := judge_mismatch(list(numbered.values()))):
        return mismatch
    dumps = {
        clue.rank: clue for clue in clues if "enqueued" in clue.facts and clue.rank not in (None, *reports)
    }
    lowest = min(numbers.values(), default=0)
    if behind := [
        rank
        for rank, clue in dumps.items()
        if rank is not None and int(clue.facts["enqueued"][:15]) == lowest - 1
    ]:
        return Blame(
            "collective_timeout", behind, f"never entered collective {lowest}", [dumps[behind[0]], waiting[0]]
        )
    behind = [rank for rank, number in numbers.items() if number == lowest]
    if (
        len(behind) == 1
        and len(numbers) > 2
        and len(set(numbers.values())) == 2
        and max(numbers.values()) - lowest < 10
    ):
        return Blame(
            "collective_timeout",
            behind,
            f"fell behind the others at collective {lowest}",
            [numbered[behind[0]]],
        )
    # A rank that aborts has timed out too, even if its words are not here.
    aborted = {clue.rank for clue in clues if clue.role == "exit" and clue.code == -signal.SIGABRT}
    missing = [
        rank for rank in rank_map.ranks if rank not in reports and rank not in aborted and rank not in dumps
    ]
    hosts = {rank_map.host_of(rank) for rank in missing}
    whole_host = (
        len(hosts) == 1 and (host := hosts.pop()) is not None and sorted(rank_map.ranks_on(host)) == missing
    )
    if reports and not single_rank_log and len(missing) <= len(reports) and (len(missing) == 1 or whole_host):
        return Blame(
            "collective_timeout", missing, "never reached a collective that the others waited in", waiting[:1]
        )
    who = words.ranks_phrase(reports) if reports else "a rank"
    alike = "all in the same one, so none was missing or behind" if len(reports) > 1 and not missing else None
    return Blame(
        "collective_timeout",
        [],
        f"{who} timed out in a collective, {alike or 'and the log does not tell for whom'}",
        waiting[:1],
    )


def judge_mismatch(reports: list[Finding]) -> Blame | None:
    """The minority is at fault. The rank that notices need not be it."""
    calls = {clue.rank: (clue.facts["op"], clue.facts.get("shape")) for clue in reports if "op" in clue.facts}
    # Sends and receives, and all-to-all exchanges, differ among ranks by design.
    if len(set(calls.values())) < 2 or any(
        re.search("SEND|RECV|COALESCED|ALLTOALL", op) for op, _ in calls.values()
    ):
        return None
    (usual, most), (_, next_most), *_ = Counter(calls.values()).most_common()
    odd = [clue for clue in reports if clue.rank is not None and calls.get(clue.rank, usual) != usual]
    if most == next_most or not odd:
        return Blame(
            "collective_mismatch",
            [],
            "the ranks called different collectives, and none is in the minority",
            reports[:2],
        )
    why = f"called {_call(calls[odd[0].rank])} where the others called {_call(usual)}"
    other = next(clue for clue in reports if calls.get(clue.rank) == usual)
    return Blame(
        "collective_mismatch",
        sorted({clue.rank for clue in odd if clue.rank is not None}),
        why,
        [odd[0], other],
    )


def _call(call: tuple[str, str | None]) -> str:
    return call[0] + (f" of size {call[1]}" if call[1] else "")
