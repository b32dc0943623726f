"""Decides whether two kinds of log were written by the same job."""

import re
from typing import NamedTuple

import numpy as np

from dmon.discovery.joining.series import (
    MIN_EQUAL,
    Series,
    common_rows,
    equal_in_order,
    equal_readings,
    middle,
    place_by_values,
)
from dmon.discovery.joining.sources import Excerpt, Source, cached_by_excerpts
from dmon.words import short_host
from parsers import names

# One counts steps from 0 and the other from 1, as Lightning's logger and its bar do.
SHIFTS = (0, 1, -1)
# A job's files are written within this time of each other, and its clocks differ by whole time zones.
TOGETHER_S, _TIME_ZONE_S = 60.0, 900.0
_EVENT_FILE = re.compile(r"tfevents\.(?P<time>\d+)\.(?P<host>.+?)\.(?P<pid>\d+)\.\d+(?:\D|$)")


class Match(NamedTuple):
    """Why a source is taken to be of the same job as another."""

    evidence: tuple[str, ...]
    # What is added to its steps to give the other's.
    shift: int = 0
    # The other prints no steps, and has the same losses in the same order.
    by_order: bool = False
    # The other names it, by its process or by its folder.
    is_named: bool = False
    ends_alike: bool = False


def match(lead: Source, other: Source) -> Match | None:
    ours, theirs = lead.excerpt, other.excerpt
    named = [text for text, holds in _NAMING if holds(lead, other)]
    # Where a job counts from 0 again after a resume, its other sources may or may not do so too.
    offsets = dict.fromkeys((other.step_offset - lead.step_offset, 0))
    found = next(filter(None, (_by_steps(ours, theirs, each) for each in offsets)), None) or _by_order(
        ours, theirs
    )
    if found is None and ours.unit == theirs.unit:
        found = Match(()) if _is_same_process(lead, other) else _by_their_ends(lead, other)
    if found is None or _is_of_another_time(lead, other):
        return None
    ends_alike = bool(len(ours.main) and len(theirs.main)) and _last_steps_are_near(
        ours.main, theirs.main.shifted(found.shift)
    )
    return found._replace(evidence=(*named, *found.evidence), is_named=bool(named), ends_alike=ends_alike)


def processes_of(source: Source) -> set[tuple[str, int]]:
    """The hosts and pids that an observer has logged, or that the names of event files hold."""
    if source.files.kind == "observer":
        return {(short_host(start.host), start.pid) for ends in source.excerpt.ends for start in ends.starts}
    found = (_EVENT_FILE.search(entry.name) for entry, _, _ in source.logs)
    return {(short_host(each["host"]), int(each["pid"])) for each in found if each}


def _is_same_process(lead: Source, other: Source) -> bool:
    """In containers every job has the same pid, so the event file must be of the observer's time too."""
    if lead.files.kind != "observer" or processes_of(lead).isdisjoint(processes_of(other)):
        return False
    ours, theirs = lead.excerpt.main, other.excerpt.main
    if not (ours.timed and theirs.timed):
        return False
    return bool(ours.times[0] - 1 <= theirs.times[-1] and theirs.times[0] <= ours.times[-1] + 1)


def _names_folder(lead: Source, other: Source) -> bool:
    path = f"/{other.files.path.absolute()}/"
    printed = (folder for ends in lead.excerpt.ends for folder in ends.folders)
    return any(f"/{folder.removeprefix('./').strip('/')}/" in path for folder in printed)


_NAMING = (("the same process wrote it", _is_same_process), ("the log names its folder", _names_folder))


def _pairs(ours: Excerpt, theirs: Excerpt) -> list[tuple[Series, Series]]:
    """An observer's loss is each step's own, but it also has the one that the script logs."""
    pairs = [(own, theirs.main) for name, own in ours.series.items() if name != names.LR and len(theirs.main)]
    if names.EVAL_LOSS in ours.series and names.EVAL_LOSS in theirs.series:
        pairs.append((ours.series[names.EVAL_LOSS], theirs.series[names.EVAL_LOSS]))
    return pairs


@cached_by_excerpts
def _by_steps(ours: Excerpt, theirs: Excerpt, offset: int) -> Match | None:
    for own, other in _pairs(ours, theirs) if "reading" not in (ours.unit, theirs.unit) else ():
        counts = {offset + shift: equal_readings(own, other, offset + shift) or 0 for shift in SHIFTS}
        shift = max(counts, key=counts.__getitem__)
        if counts[shift] >= MIN_EQUAL and _same_clock(own, other, shift):
            return Match(("it has the same losses at the same steps",), shift)
    return None


@cached_by_excerpts
def _by_order(ours: Excerpt, theirs: Excerpt) -> Match | None:
    """Where one of the two prints no steps."""
    if ours.unit != "step" and theirs.unit == "step":
        is_same = _is_in_order(ours.main, theirs.main, ours, theirs)
    else:
        own = (series for series, _ in _pairs(ours, theirs) if theirs.unit == "reading")
        is_same = any(_is_in_order(theirs.main, series, ours, theirs) for series in own)
    evidence = ("it has the same losses in the same order",)
    return Match(evidence, by_order=theirs.unit == "step") if is_same else None


def _is_in_order(unnumbered: Series, other: Series, *excerpts: Excerpt) -> bool:
    """Rows cannot be counted across a file's skipped middle, so there the last values are looked up."""
    if (start := place_by_values(unnumbered, other)) is None:
        return False
    if not any(each.has_gap for excerpt in excerpts for each in excerpt.stepping):
        return bool(equal_in_order(unnumbered, other, start))
    last = [(one[-2 * MIN_EQUAL :], two) for one, two in ((unnumbered, other), (other, unnumbered))]
    return any(place_by_values(*pair) is not None for pair in last)


def _same_clock(own: Series, other: Series, shift: int) -> bool:
    """A job that is run twice with one seed has the same losses, but not at the same times."""
    if not (own.timed and other.timed):
        return True
    rows, other_rows = common_rows(own, other, shift)
    apart_s = abs(middle(own.times[rows] - other.times[other_rows]))
    return bool(np.isnan(apart_s)) or (
        apart_s < 86400 and (apart_s + TOGETHER_S / 2) % _TIME_ZONE_S < TOGETHER_S
    )


def _last_steps_are_near(ours: Series, theirs: Series) -> bool:
    return abs(ours.last - theirs.last) <= max(ours.stride, theirs.stride) + 1


def _by_their_ends(lead: Source, other: Source) -> Match | None:
    """For a log with too few losses to compare, such as that of a progress bar which is drawn only once."""
    ours, theirs = lead.excerpt.main, other.excerpt.main
    if not (0 < len(ours) < MIN_EQUAL and theirs.timed and _last_steps_are_near(ours, theirs)):
        return None
    shift = next((shift for shift in SHIFTS if equal_readings(ours, theirs, shift)), None)
    if shift is None and any(len(common_rows(ours, theirs, each)[0]) for each in SHIFTS):
        return None
    # Steps such as 49 and 99 are counted from 0.
    shift = int(theirs.stride > 1 and (theirs.last + 1) % theirs.stride == 0) if shift is None else shift
    is_together = -1 <= lead.files.modified - theirs.times[-1] <= TOGETHER_S
    return (
        Match(("it ends at the same step and time",), shift)
        if is_together and (lead.excerpt.has_failed or lead.excerpt.says_finished)
        else None
    )


def _is_of_another_time(lead: Source, other: Source) -> bool:
    """Whether the printed log had stopped before the event file began. A copied file's time says nothing."""
    theirs = other.excerpt.main
    if lead.files.kind != "printed" or other.files.kind != "tensorboard" or not theirs.timed:
        return False
    return bool(
        lead.files.modified < theirs.times[0] - TOGETHER_S
        and abs(other.files.modified - theirs.times[-1]) < TOGETHER_S
    )
