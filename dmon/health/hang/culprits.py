"""Picks the ranks that the others wait for, by the rules that docs/diagnosis.md lists under Hangs."""

from collections import defaultdict

from dmon.health import stacks
from dmon.health.hang.status import RankStatus


def find_culprits(ranks: list[RankStatus]) -> list[RankStatus]:
    if len(ranks) == 1:
        return ranks
    if stale := [rank for rank in ranks if rank.stale]:
        return _despite_stale(stale, [rank for rank in ranks if not rank.stale])
    outside = [rank for rank in ranks if not rank.in_collective]
    # A busy GPU may be in a collective that the observer cannot see, but an idle one waits for its own host.
    on_host = [rank for rank in outside if not rank.is_ahead_of_gpu]
    fewest = min((rank.collectives for rank in ranks if rank.collectives is not None), default=None)
    # A host counts a collective at its launch, so the count says nothing of a GPU that is behind it.
    counted = [rank for rank in ranks if rank.collectives == fewest]
    behind = [] if any(rank.is_ahead_of_gpu for rank in counted) else counted
    # Under pipeline parallelism the counts differ by stage, so the stack breaks a tie among those behind.
    behind_outside = [rank for rank in on_host if rank.collectives == fewest]
    in_barrier = [rank for rank in ranks if stacks.is_in_barrier(rank.place)]
    for suspects in (behind_outside, on_host, outside, behind, _in_rarest_place(ranks), in_barrier):
        if 0 < len(suspects) < len(ranks):
            return suspects
    return []


def _despite_stale(stale: list[RankStatus], alive: list[RankStatus]) -> list[RankStatus]:
    """Ranks without heartbeats are at fault, unless they may only be waiting for one that shows its fault."""
    on_host = [rank for rank in alive if rank.gpu_state == "idle" and not rank.in_collective]
    if on_host and all(rank.state != "stopped" for rank in stale):
        return on_host
    if frozen := [rank for rank in stale if not rank.may_wait_for_launch]:
        return frozen
    busy = [rank for rank in alive if rank.gpu_state == "busy"]
    return busy or [rank for rank in alive if stacks.is_in_barrier(rank.place)] or (stale if alive else [])


def _in_rarest_place(ranks: list[RankStatus]) -> list[RankStatus]:
    groups: defaultdict[str, list[RankStatus]] = defaultdict(list)
    for rank in ranks:
        groups[rank.activity].append(rank)
    smallest, *larger = sorted(groups.values(), key=len)
    return smallest if larger and len(smallest) < len(larger[0]) else []
