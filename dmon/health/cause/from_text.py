"""Gathers the case of a job that ran without the harness: the clues that nothing has overtaken."""

import re
from dataclasses import replace

from dmon.health.cause.case import Case
from dmon.health.cause.roster import Roster
from dmon.model.cut import Cut
from dmon.reading.source import Source
from parsers.clues.clue import Clue

# An error in one file is overtaken when another logs a step this much later, by its own time or the file's.
OVERTAKEN_S = 30.0
# A progress bar is drawn once more after a traceback. A log that ends so is believed once it is this quiet.
LAST_REDRAW_QUIET_S = 60.0
_POD = re.compile(r"[a-z0-9-]+-(?:master|worker|launcher)-\d+")


def case_from_text(cut: Cut, finished: bool, reached: str | None) -> Case | None:
    sources = cut.run.sources
    if not any(source.epilogue.clues for source in sources):
        return None
    stepping = [source for source in sources if source.history.last_step_lines[1]]
    clues = [clue for source in sources for clue in _standing(source, stepping, cut, finished)]
    if not any(clue.role != "hint" or "scale" in clue.facts for clue in clues):
        return None
    hosts = dict(cut.run.hosts)
    for source in sources:
        # Under Kubernetes a pod's log is saved under its name, which is also its host name.
        if (rank := _rank_of(source)) is not None and _POD.fullmatch(stem := source.spec.path.stem):
            hosts[rank] = hosts.get(rank) or stem
    roster = Roster(
        clues, (place for source in sources for place in source.epilogue.places), hosts, cut.world_size
    )
    voices = {clue.rank for clue in clues if clue.role != "exit"} - {None}
    one_voice = len(voices) == 1 and (
        (len(sources) == 1 and _rank_of(sources[0]) is not None)
        or any(c.local_rank is not None and c.role != "exit" for c in clues)
    )
    return Case(clues, roster, reached, began=bool(stepping), one_voice=one_voice)


def since_fresh_start(source: Source) -> list[Clue]:
    clues = source.epilogue.clues
    start = max([clue.line for clue in clues if clue.role == "fresh"], default=0)
    return [replace(clue, file=str(source.spec.path)) for clue in clues if clue.line > start]


def _standing(source: Source, stepping: list[Source], cut: Cut, finished: bool) -> list[Clue]:
    if source.spec.role == "log" and source.history.attempt < max(
        each.spec.attempt for each in cut.run.sources
    ):
        return []
    clues = since_fresh_start(source)
    before_last, last = source.history.last_step_lines
    after = [clue for clue in clues if clue.line >= last]
    if last:
        # Steps that overflow are logged like any others, so the overflows among the last ones all stand.
        overflows = [clue for clue in clues if "scale" in clue.facts and clue.line < last]
        lasting = overflows if overflows and overflows[-1].line >= max(before_last, last - 2) else []
        clues = lasting + _overtaken_by_buffers(clues, after, before_last, cut.quiet_s) + after
    elif stepping:
        clues = _not_overtaken_elsewhere(source, clues, stepping)
    if finished and not _fails_in_last_act(clues, is_ordered=last > 0, says_so=bool(cut.run.facts.outcome)):
        return []
    rank = _rank_of(source)
    return [
        replace(c, rank=rank)
        if c.rank is None and c.role in ("own", "victim", "waiting") and c.host is None
        else c
        for c in clues
    ]


def _fails_in_last_act(clues: list[Clue], is_ordered: bool, says_so: bool) -> bool:
    """For a job that has done all its steps, or `says_so`.

    As ranks leave, the rest lose their peers, harmlessly.
    """
    faults = [clue for clue in clues if clue.role in ("own", "waiting") and clue.cause != "rendezvous"]
    summarised = any(clue.role == "exit" and clue.host for clue in clues)
    fatal = any(clue.fatal for clue in faults) or any(clue.role == "exit" for clue in clues)
    return bool(faults) and (summarised or (is_ordered and (fatal or not says_so)))


def _overtaken_by_buffers(
    clues: list[Clue], after: list[Clue], before_last: int, quiet_s: float
) -> list[Clue]:
    """Errors from before the last step that still count: the job died, and the steps after them
    were old ones.
    """
    earlier = clues[: len(clues) - len(after)]
    if any(clue.role == "own" for clue in after):
        return []
    if any(clue.role in ("exit", "victim", "waiting") for clue in after):
        # A launcher that reported an exit before those steps has restarted the job since.
        restart = max([clue.line for clue in earlier if clue.role in ("exit", "outside")], default=0)
        return [clue for clue in earlier if clue.line > restart and (clue.fatal or clue.line > before_last)]
    lately = [clue for clue in earlier if clue.line > before_last > 0]
    return [
        clue
        for clue in lately
        if clue.role != "hint" and (quiet_s > LAST_REDRAW_QUIET_S or clue.role == "outside")
    ]


def _not_overtaken_elsewhere(source: Source, clues: list[Clue], stepping: list[Source]) -> list[Clue]:
    """For a file without steps, such as a job's .err, beside one that has them."""
    went_on = [
        each
        for each in stepping
        if not any(
            c.role != "hint" and c.line >= each.history.last_step_lines[1] for c in each.epilogue.clues
        )
    ]
    if (
        source.spec.role == "log"
        and went_on == stepping
        and max(each.heard for each in stepping) > source.heard + OVERTAKEN_S
    ):
        return []
    last_time = max(each.history.last_time for each in stepping)
    past = max(
        [clue.line for clue in clues if clue.time is not None and clue.time < last_time - OVERTAKEN_S],
        default=0,
    )
    # Slurm's last words on an attempt are followed by a few of its effects.
    clues = [clue for clue in clues if clue.line > past] if source.spec.role == "log" else clues
    if past and not any(clue.role in ("own", "outside", "waiting") for clue in clues):
        return []
    # A bare traceback may be of an error that was caught hours before the job was ended from outside.
    outside = next((clue for clue in clues if clue.role == "outside"), None)
    if outside and not any(clue.role == "exit" and clue.line < outside.line for clue in clues):
        return [clue for clue in clues if clue.fatal or clue.role != "own"]
    return clues


def _rank_of(source: Source) -> int | None:
    """The one rank whose output a file holds, by its name or by its only greeting beside other such files."""
    if source.spec.rank is not None:
        return source.spec.rank
    greeted = list(source.history.hosts)
    return greeted[0] if len(greeted) == 1 and _POD.fullmatch(source.spec.path.stem) else None
