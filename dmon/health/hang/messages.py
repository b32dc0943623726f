"""Words the diagnosis of a hang."""

from collections import defaultdict

from dmon import words
from dmon.health import stacks
from dmon.health.hang.culprits import find_culprits
from dmon.health.hang.status import RankStatus
from dmon.health.results import Diagnosis, Evidence, Verdict
from dmon.model.run_at import RunAt


def hung_verdict(at: RunAt, ranks: list[RankStatus], stuck_s: float) -> Verdict:
    alive = {rank.proc.rank: rank for rank in ranks}
    ended = [rank for rank in at.procs if rank not in alive]
    culprits = [] if ended else find_culprits(ranks)
    at_fault = ended or [rank.proc.rank for rank in culprits]
    waiting = sorted(alive.keys() - at_fault)
    states = dict.fromkeys(waiting, "waiting" if at_fault else "hung")
    states.update({rank.proc.rank: "silent" if rank.stale else "hung" for rank in culprits})
    hosts = {at.host_of(rank) for rank in at_fault}
    host = hosts.pop() if len(hosts) == 1 else None
    one = len(at_fault) == 1
    if at_fault:
        what, advice = _fault(at, culprits, one, host)
        what = words.ranks_phrase(at_fault) + (f" ({host}) " if host else " ") + what
        if waiting:
            verb = "waits" if len(waiting) == 1 else "wait"
            what += f"; {words.ranks_phrase(waiting)} {verb} for {'it' if one else 'them'}"
            what += _collective_on_gpu([alive[rank] for rank in waiting])
    else:
        what = _without_culprit(ranks)
        advice = "Read the stacks in the evidence; for a collective, check the network with NCCL_DEBUG=INFO."
    message = f"Hung for {words.duration(stuck_s)} {_when(at)}: {what}."
    # A whole node that is silent is named by its first rank. Several ranks that are merely stuck are not.
    named = one or (host is not None and bool(culprits) and culprits[0].stale)
    evidence = _folded_stacks(culprits) + _folded_stacks([alive[rank] for rank in waiting])
    diagnosis = Diagnosis("hang", at_fault[0] if named else None, host, message, advice, evidence)
    return Verdict("hung", diagnosis, states)


def _when(at: RunAt) -> str:
    """In a thinned log, the heartbeats know of steps that have no record. A sparse one may miss the last."""
    beats = [beat for proc in at.alive if proc.start.log_every and (beat := proc.last_beat(at.moment.time))]
    if not (step := max([at.step or 0, *(int(beat.step) for beat in beats)])) and at.step is None:
        return "before its first step"
    return f"{'after' if beats and all(beat.next_s for beat in beats) else 'at'} step {step:,}"


def _fault(at: RunAt, culprits: list[RankStatus], one: bool, host: str | None) -> tuple[str, str]:
    """What the ranks at fault are doing, and the advice. Ranks that have ended are not in `culprits`."""
    has, are = ("has", "is") if one else ("have", "are")
    if not culprits:
        return f"{has} already ended", "Make every rank run the same number of steps and collectives."
    first, pid = culprits[0], culprits[0].proc.start.pid
    dump = f"py-spy dump --native --pid {pid}"
    if one and first.state == "stopped":
        return "is stopped, as by SIGSTOP or a debugger", f"Resume it with kill -CONT {pid} on that host."
    if first.may_wait_for_launch:
        advice = f"A kernel may not end, so that CUDA's launch queue is full. See where with {dump}."
        return f"{are} {first.activity}, in a torch call that lets no other thread run", advice
    if one and first.stale and (location := stacks.code_location(first.stack)):
        return f"is {location}, in native code that lets no other thread run", f"See where with {dump}."
    if first.stale:
        silence = words.duration((at.now or 0) - max(rank.last_record for rank in culprits))
        check = f"{host or 'the host'} is up, and whether the process is stopped or stuck in native code"
        return f"{has} sent no heartbeat for {silence}", f"Check whether {check}: {dump}."
    if first.gpu_state == "busy":
        advice = (
            "Run again with CUDA_LAUNCH_BLOCKING=1 to see which kernel it is, and check dmesg on that host."
        )
        return f"{has} work on {'its GPU' if one else 'their GPUs'} that does not end", advice
    if first.in_collective:
        what = f"{are} {first.activity}" + ", in a barrier" * stacks.is_in_barrier(first.place)
        return what, "Make every rank call the same collectives in the same order."
    advice = "The whole stack is in the evidence. If that code is only slow, have it print its progress."
    return f"{are} {first.activity}", advice


def _collective_on_gpu(waiting: list[RankStatus]) -> str:
    """Their hosts may stand anywhere, as at `loss.item()`, so the message says what they wait for."""
    places = {rank.wait_stack and stacks.code_location(rank.wait_stack) for rank in waiting}
    return f" in a collective launched {places.pop()}" if len(places) == 1 and None not in places else ""


def _without_culprit(ranks: list[RankStatus]) -> str:
    places = {rank.activity for rank in ranks}
    if len(places) == 1:
        return f"all {len(ranks):,} ranks are {places.pop()}, so no one rank is to blame"
    return "the ranks wait in different places, and the log cannot tell which is at fault"


def _folded_stacks(ranks: list[RankStatus]) -> tuple[Evidence, ...]:
    """One piece of evidence for each distinct stack, headed by the ranks that have it."""
    groups: defaultdict[str, list[RankStatus]] = defaultdict(list)
    for rank in ranks:
        groups[_stack_text(rank).rstrip()].append(rank)
    return tuple(
        Evidence(same[0].proc.path, same[0].line, f"{words.ranks_phrase(r.proc.rank for r in same)}:\n{text}")
        for text, same in groups.items()
    )


def _stack_text(rank: RankStatus) -> str:
    if rank.stack and rank.wait_stack and not rank.stack.endswith(rank.wait_stack):
        gpu = f"The GPU waits for the collective launched at:\n{rank.wait_stack}"
        return f"The host stands at:\n{rank.stack}{gpu}"
    if rank.stack and rank.gpu_state == "busy":
        return f"The GPU is busy with earlier work. The host stands at:\n{rank.stack}"
    return rank.stack or ("no heartbeat" if rank.stale else rank.activity)
