"""Picks the rank that the others wait for, by the rules in docs/stacks.md, and words the verdict."""

from collections import defaultdict
from collections.abc import Sequence

from dmon import words
from dmon.health import stacks
from dmon.stacks.values import DISK_WAIT, STOPPED, WATCH_S, Answers, RankStack, Suspect

Judgement = tuple[Suspect | None, str]


def judge(ranks: list[RankStack], absent: dict[int, str | None], answers: Answers) -> Judgement:
    """`absent` holds the ranks for which no process was found, each with its host if that is known."""
    numbers = [rank.rank for rank in ranks if rank.rank is not None]
    if len(set(numbers)) < len(numbers):
        return None, "Several processes have the same rank, so these are several jobs. Pick one with --pid."
    if stopped := [rank for rank in ranks if rank.state == STOPPED]:
        resume = f" kill -CONT {stopped[0].pid} resumes it." if len(stopped) == 1 else ""
        text = f"{_subject(stopped)} stopped{_at(stopped)}, as by SIGSTOP or a debugger.{resume}"
        return _only(stopped), text
    waiting = [rank for rank in ranks if rank.place in ("collective", "gpu") and rank.motion != "moves"]
    others = [rank for rank in ranks if rank.place not in ("collective", "gpu") or rank.motion == "moves"]
    # One look alone does not show that a rank waits.
    is_watched = all(rank.motion != "unknown" or not rank.stack for rank in waiting)
    if waiting and is_watched and not others:
        return _among_waiting(ranks, absent, answers)
    if waiting and is_watched and all(rank.place == "host" and _is_stuck(rank) for rank in others):
        return _only(others), f"{_subject(others)} {_doing(others)}; {_wait_for(waiting, others)}."
    if moving := [rank for rank in ranks if rank.motion == "moves"]:
        return None, _with_moving(moving, waiting, ranks)
    if not any(rank.stack for rank in ranks):
        return None, "No rank's stack could be read."
    odd = None if absent or answers.silent or answers.failed else _odd_one(ranks)
    if odd and (odd.place == "host" or any(rank.place == "collective" for rank in ranks if rank is not odd)):
        rest = [rank for rank in ranks if rank is not odd]
        return _only([odd]), f"{_subject([odd])} {_doing([odd])}, while {names(rest)} are {_doing(rest)}."
    return None, _without_suspect(ranks)


def names(ranks: Sequence[RankStack]) -> str:
    """`ranks 0-2`. A process whose rank is unknown goes by its pid."""
    known = [rank.rank for rank in ranks if rank.rank is not None]
    unknown = [rank.pid for rank in ranks if rank.rank is None]
    processes = f"process{'es' * (len(unknown) > 1)} {words.rank_ranges(unknown)}"
    return " and ".join([words.ranks_phrase(known)] * bool(known) + [processes] * bool(unknown))


def _among_waiting(ranks: list[RankStack], absent: dict[int, str | None], answers: Answers) -> Judgement:
    """Every rank that was seen waits: for one that was not, or in different collectives."""
    wait = _wait(ranks) + _at(ranks)
    only_absent = next(iter(absent)) if len(absent) == 1 else None
    if len(answers.silent) == 1 and not answers.failed:
        return Suspect(only_absent, answers.silent[0]), f"{answers.silent[0]} does not answer, and {wait}."
    is_sure = answers.is_whole_job and not (answers.silent or answers.failed)
    if absent and (is_sure or all(absent.values())):
        hosts = set(absent.values())
        host = hosts.pop() if len(hosts) == 1 else None
        who = words.sentence(words.ranks_phrase(absent)) + f" ({host})" * bool(host)
        suspect = None if only_absent is None else Suspect(only_absent, host)
        return suspect, f"{who} {'has' if len(absent) == 1 else 'have'} no process any more, and {wait}."
    if absent or answers.silent or answers.failed:
        return None, f"{words.sentence(wait)}, perhaps for a rank that dmon could not see."
    odd = _odd_one(ranks) or _outside_backward(ranks)
    # Ranks that only wait for their GPUs stop at whichever line synchronises first, which shows nothing.
    if odd and any(rank.place == "collective" and not _is_in_backward(rank) for rank in ranks):
        rest = [rank for rank in ranks if rank is not odd]
        text = f"{_subject([odd])} waiting{_exactly_at([odd])}, but {_wait(rest)}{_exactly_at(rest)}"
        return _only([odd]), f"{text}: their collectives do not match."
    return None, _without_suspect(ranks)


def _odd_one(ranks: list[RankStack]) -> RankStack | None:
    """The one rank that is elsewhere, while two or more stand still at one line."""
    by_line = defaultdict(list)
    for rank in ranks:
        by_line[_line(rank), rank.stack[:1]].append(rank)
    few, *many = sorted(by_line.values(), key=len)
    if len(many) != 1 or len(few) != 1 or len(many[0]) < 2 or not few[0].stack or not _is_stuck(few[0]):
        return None
    return few[0] if all(rank.motion == "still" for rank in many[0]) else None


def _outside_backward(ranks: list[RankStack]) -> RankStack | None:
    """Every rank must average its gradients, so the one in another collective has left the common path."""
    outside = [rank for rank in ranks if not _is_in_backward(rank)]
    return outside[0] if len(outside) == 1 < len(ranks) and outside[0].place == "collective" else None


def _is_in_backward(rank: RankStack) -> bool:
    return any(frame.function.endswith("backward") for frame in rank.stack[:1])


def _is_stuck(rank: RankStack) -> bool:
    """Without a stack, the rank's place comes from a state or an idle GPU that has lasted throughout."""
    return rank.motion in ("still", "loops") or (not rank.stack and rank.motion == "unknown")


def _line(rank: RankStack) -> object:
    return stacks.own_frame(rank.stack) if rank.stack else None


def _only(ranks: list[RankStack]) -> Suspect | None:
    return Suspect(ranks[0].rank, ranks[0].host, ranks[0].pid) if len(ranks) == 1 else None


def _subject(ranks: list[RankStack]) -> str:
    hosts = {rank.host for rank in ranks}
    host = f" ({hosts.pop()})" if len(hosts) == 1 else ""
    return f"{words.sentence(names(ranks))}{host} {'is' if len(ranks) == 1 else 'are'}"


def _at(ranks: list[RankStack]) -> str:
    """` in load (data.py:88)`, if they all are."""
    is_one_line = ranks[0].stack and len(set(map(_line, ranks))) == 1
    return f" {stacks.location(ranks[0].stack)}" if is_one_line else ""


def _exactly_at(ranks: list[RankStack]) -> str:
    """Under a framework, the script's own line is that of `trainer.fit()` wherever a rank is."""
    where, innermost = _at(ranks), {rank.stack[:1] for rank in ranks}
    is_below = where and len(innermost) == 1 and ranks[0].stack[0] != _line(ranks[0])
    return f"{where}, inside {ranks[0].stack[0].function}" if is_below else where


def _doing(ranks: list[RankStack]) -> str:
    first = ranks[0]
    if len(ranks) > 1:
        return _at(ranks).strip() or "outside any collective"
    if first.workers:
        worker = first.workers[0]
        where = "stopped" if worker.state == STOPPED else stacks.location(worker.stack)
        return f"waiting for its loader worker (pid {worker.pid}), which is {where}"
    if first.state == DISK_WAIT:
        return f"in disk wait{_at(ranks)}"
    if not first.stack:
        return "leaving its GPU idle"
    return ("looping" * (first.motion == "loops") + _exactly_at(ranks)).strip()


def _wait(ranks: list[RankStack]) -> str:
    return f"{names(ranks)} wait{'s' * (len(ranks) == 1)}"


def _wait_for(waiting: list[RankStack], others: list[RankStack]) -> str:
    return f"{_wait(waiting)} for {'it' if len(others) == 1 else 'them'}"


def _with_moving(moving: list[RankStack], waiting: list[RankStack], ranks: list[RankStack]) -> str:
    if len(moving) == len(ranks):
        return "Every rank moved while dmon looked, so none stands out."
    if len(moving) + len(waiting) == len(ranks):
        return f"{_subject(moving)} at work{_at(moving)}; {_wait_for(waiting, moving)}."
    return f"{words.sentence(names(moving))} moved while dmon looked, so no one rank is shown to be at fault."


def _without_suspect(ranks: list[RankStack]) -> str:
    if unwatched := [rank for rank in ranks if rank.motion == "unknown"]:
        return f"dmon could not watch {names(unwatched)}, so no one rank is shown to be at fault."
    if len(ranks) == 1:
        return f"{_subject(ranks)} {_doing(ranks)}, and did not get further in {WATCH_S} s."
    if where := _at(ranks):
        return f"All {len(ranks):,} ranks stayed{where} for {WATCH_S} s, so no one rank stands out."
    return "The ranks are in different places, and the stacks do not show which one is at fault."
