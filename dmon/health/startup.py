"""Says for how long a job has been starting, and where its processes stand."""

from collections import defaultdict

from dmon import words
from dmon.health import stacks
from dmon.health.hang.status import STALE_S
from dmon.health.results import Verdict
from dmon.model.run_at import RunAt
from parsers.events import Launch, Starting

MAX_PLACES = 3


def judge_without_ranks(at: RunAt, silent_after_s: float) -> Verdict | None:
    """None unless `dmon run` has logged a process that is no rank yet."""
    if not any(isinstance(note, Starting) for parsed in at.run.parsed_logs for note in parsed.notes[-1:]):
        return None
    if at.quiet_s > silent_after_s:
        return Verdict(
            "silent",
            remark=f"Nothing has trained, and no process has written for {words.duration(at.quiet_s)}.",
        )
    return Verdict("starting", remark=remark(at))


def remark(at: RunAt) -> str:
    now, waiting = at.now or 0.0, _not_yet_ranks(at)
    began = [proc.began - (proc.start.waited_s or 0.0) for proc in at.alive]
    began += [at.run.launcher_time(launch.host, launch.time) for launch, _ in waiting]
    # The ranks at each place. None stands for a process whose rank is not known.
    places: defaultdict[str | None, list[int | None]] = defaultdict(list)
    for proc in at.alive:
        beat = proc.last_beat(at.moment.time)
        places[_place(beat.stack) if beat and now - beat.time < STALE_S else None].append(proc.rank)
    for _, note in waiting:
        if not at.alive or note.rank not in (None, *at.procs):
            places[_place(note.stack)].append(note.rank)
    absent = (
        set(range(at.world_size or 0))
        - {rank for ranks in places.values() for rank in ranks}
        - at.procs.keys()
    )
    places.pop(None, None)
    fewest_first = sorted(places.items(), key=lambda item: len(item[1]))[:MAX_PLACES]
    where = "; ".join(f"{_who(ranks, at.world_size)}{place}" for place, ranks in fewest_first)
    attempt = " in this attempt" * (len(at.attempts) > 1)
    text = f"Starting for {words.duration(max(now - min(began, default=now), 0.0))}: "
    text += f"{where}." if where else f"no step yet{attempt}."
    return text + (f" Waiting for {words.ranks_phrase(absent)} to start." if absent and at.alive else "")


def _not_yet_ranks(at: RunAt) -> list[tuple[Launch, Starting]]:
    """The live ones that run the user's code, if any do, and not those that wait for such a child."""
    live = []
    for parsed in at.run.parsed_logs:
        for note in parsed.notes[-1:] if parsed.launches else ():
            if isinstance(note, Starting) and (at.now or 0.0) - at.run.time_of(parsed, note.time) < STALE_S:
                live.append((parsed.launches[-1], note))
    live = [each for each in live if stacks.is_in_users_code(each[1].stack)] or live
    parents = {(launch.host, note.parent) for launch, note in live}
    return [(launch, note) for launch, note in live if (launch.host, launch.pid) not in parents]


def _place(stack: str | None) -> str | None:
    place = stacks.code_location(stack)
    if place and "in init_process_group" in (stack or ""):
        return f"waiting in init_process_group, called {place}"
    if place and "in _find_and_load" in (stack or ""):
        return f"importing a module {place}" if stacks.is_in_users_code(stack) else "importing a module"
    return place


def _who(ranks: list[int | None], world_size: int | None) -> str:
    known = [rank for rank in ranks if rank is not None]
    if len(known) < len(ranks) or world_size == 1:
        return ""
    return words.ranks_phrase(known) + (" is " if len(known) == 1 else " are ")
