"""Gives each job its other sources. One that fits several jobs equally well is given to none."""

import os
from collections import defaultdict
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from dmon.discovery.joining.continuation import begins_late
from dmon.discovery.joining.same_job import SHIFTS, TOGETHER_S, Match, match, processes_of
from dmon.discovery.joining.sources import KINDS, Excerpt, Experiment, Job, Source
from parsers import names

# Among more jobs than this, a source is compared only with this many: those with the most equal readings.
_MAX_COMPARED = 8
_KNOWN_KEYS: WeakKeyDictionary[Excerpt, dict[bool, np.ndarray]] = WeakKeyDictionary()


class _Fit(NamedTuple):
    """An experiment that another's sources fit, and for each of those the job and the match."""

    owner: Experiment
    candidate: Experiment
    matches: dict[Job, tuple[Job, Match]]
    # The better fit has the higher one.
    score: tuple[int, ...]


def join_event_files(experiments: list[Experiment]) -> list[Experiment]:
    """Before the chains, since a printed log may have no steps but those of its job's event files."""
    printed = [each for each in experiments if each.kind == "printed"]
    events = [each for each in experiments if each.kind == "tensorboard"]
    once = [each for each in events if not any(file.attempt for file in each.jobs[0].lead.files.files)]
    joined = _join(printed, once, from_the_start=True)
    return [each for each in experiments if each not in joined]


def join_companions(experiments: list[Experiment], slurm_outputs: list[Experiment]) -> list[Experiment]:
    """`slurm_outputs` are no runs of their own, whether they are joined or not."""
    _join([each for each in experiments if each.kind == "observer"], slurm_outputs, from_the_start=False)
    for place, kind in enumerate(KINDS[1:], 1):
        owners = [each for each in experiments if each.kind in KINDS[:place]]
        joined = _join(owners, [each for each in experiments if each.kind == kind], from_the_start=False)
        experiments = [each for each in experiments if each not in joined]
    return experiments


def _join(owners: list[Experiment], candidates: list[Experiment], from_the_start: bool) -> set[Experiment]:
    """Returns the candidates that have become part of an owner."""
    if not owners or not candidates:
        return set()
    index = _Index(owners)
    offers: defaultdict[Experiment, list[_Fit]] = defaultdict(list)
    for candidate in candidates:
        fits = [fit for owner in index.owners_like(candidate) if (fit := _fit(owner, candidate))]
        if (fit := _best(fits)) and (not from_the_start or _begin_together(fit)):
            offers[fit.owner].append(fit)
    accepted: list[_Fit] = []
    for fits in offers.values():
        # An observer's log may span several jobs, and a script may have several writers.
        named = [fit for fit in fits if fit.owner.kind == "observer" and _is_one_of_its_kind(fit, fits)]
        accepted += named or filter(None, [_best(fits)])
    for fit in accepted:
        _merge(fit)
    return {fit.candidate for fit in accepted}


def _best(fits: list[_Fit]) -> _Fit | None:
    best = [fit for fit in fits if fit.score == max(each.score for each in fits)]
    return best[0] if len(best) == 1 else None


def _fit(owner: Experiment, candidate: Experiment) -> _Fit | None:
    matches = {job: pair for job in candidate.jobs if (pair := _matching_job(job, owner))}
    last = next((job for job in reversed(candidate.jobs) if len(job.lead.excerpt.main)), candidate.jobs[-1])
    if last not in matches or _goes_on_after(owner, last.numbered, matches[last][1]):
        return None
    owners_job, found = matches[last]
    ours, theirs = owners_job.lead.files, last.lead.files
    depth = os.path.commonpath([ours.path.absolute(), theirs.path.absolute()]).count("/")
    together = abs(ours.modified - theirs.modified) < TOGETHER_S
    return _Fit(owner, candidate, matches, (found.is_named, depth, found.ends_alike, together))


def _matching_job(candidate: Job, owner: Experiment) -> tuple[Job, Match] | None:
    """The owner's job that it matches best, and of equal ones the latest."""
    found = []
    for job in reversed(owner.jobs):
        for source, other in product(job.sources, candidate.sources):
            if each := match(source, other):
                shift = each.shift + source.step_offset - other.step_offset
                by_order = job.lead.is_renumbered or (each.by_order and source is job.lead)
                found.append((job, each._replace(shift=shift, by_order=by_order)))
    return max(found, key=lambda pair: (pair[1].is_named, pair[1].ends_alike), default=None)


def _goes_on_after(owner: Experiment, other: Source, found: Match) -> bool:
    """Whether it has the steps of a later job, whose log is elsewhere. The owner's state would be stale."""
    lead = next((job.lead for job in reversed(owner.jobs) if len(job.lead.excerpt.main)), None)
    if lead is None or not (owner.jobs[-1].lead.excerpt.has_failed or lead.excerpt.says_finished):
        return False
    ours, theirs = lead.excerpt.main, other.excerpt.main
    if found.by_order or not (lead.has_steps and other.has_steps):
        return other.files.modified > owner.jobs[-1].lead.files.modified + TOGETHER_S
    # A job that is killed loses the output that it has held back. Only a file that was not copied shows that.
    if (
        theirs.timed
        and other.files.modified - TOGETHER_S < theirs.times[-1] <= owner.jobs[-1].lead.files.modified
    ):
        return False
    reached = max(each.excerpt.main.last + each.step_offset for each in owner.sources if each.has_steps)
    ahead = theirs.last + other.step_offset + found.shift - reached
    return ahead > 2 * max(ours.stride, theirs.stride, 1) and not _has_wrong_last_step(lead.excerpt)


def _has_wrong_last_step(excerpt: Excerpt) -> bool:
    """A counter that restarts with each epoch needs the lines in between."""
    return excerpt.total is None and any(each.has_gap for each in excerpt.stepping)


def _begin_together(fit: _Fit) -> bool:
    ((other, (job, found)),) = fit.matches.items()
    ours, theirs = job.lead.excerpt.main, other.lead.excerpt.main
    return (
        found.by_order
        or len(ours) <= 1
        or not len(theirs)
        or abs(ours.first - theirs.first) <= max(ours.stride, theirs.stride) + 1
    )


def _is_one_of_its_kind(fit: _Fit, fits: list[_Fit]) -> bool:
    """Whether it is named, or no other candidate begins at the same step."""
    firsts = [each.candidate.jobs[0].numbered.excerpt.main.steps[:1].tolist() for each in fits]
    return bool(fit.score[0]) or firsts.count(firsts[fits.index(fit)]) == 1


def _merge(fit: _Fit) -> None:
    owner, (_, last) = fit.owner, list(fit.matches.values())[-1]
    # Earlier jobs, of which the owner has no log.
    first = next(job for job in fit.candidate.jobs if job in fit.matches)
    earlier = (
        fit.candidate.jobs[: fit.candidate.jobs.index(first)]
        if begins_late(owner.jobs[0].numbered.excerpt)
        else []
    )
    if earlier:
        owner.jobs[0].lead.evidence, owner.jobs[0].lead.resumed_from = (
            first.lead.evidence,
            first.lead.resumed_from,
        )
        owner.jobs[:0] = earlier
    for job in fit.candidate.jobs[len(earlier) :]:
        owners_job, found = fit.matches.get(job, (None, last._replace(evidence=("it is of the same chain",))))
        job.lead.evidence = found.evidence
        for source in job.sources:
            source.step_offset += found.shift
        if owners_job and found.by_order:
            owners_job.lead.is_renumbered = True
        # A Trainer's state, or a table that is appended to, holds the readings of the earlier jobs too.
        may_span = len(owner.jobs) > 1 and job.lead.files.kind in ("table", "trainer_state")
        (owner.shared if owners_job is None or may_span else owners_job.companions).extend(job.sources)
    owner.shared += fit.candidate.shared


class _Index:
    """The owners by their readings and their processes, so that a sweep is not compared pair by pair."""

    def __init__(self, owners: list[Experiment]) -> None:
        self._owners = owners
        self._by_process: defaultdict[tuple[str, int], list[Experiment]] = defaultdict(list)
        keys: list[np.ndarray] = [np.empty(0, np.int64)]
        for owner in owners if len(owners) > _MAX_COMPARED else ():
            keys.append(np.concatenate([_keys(source.excerpt, False) for source in owner.sources]))
            for process in _processes(job.lead for job in owner.jobs if owner.kind == "observer"):
                self._by_process[process].append(owner)
        order = (joined := np.concatenate(keys)).argsort()
        self._keys, self._owner_of = (
            joined[order],
            np.repeat(np.arange(len(keys)) - 1, list(map(len, keys)))[order],
        )

    def owners_like(self, candidate: Experiment) -> list[Experiment]:
        if len(self._owners) <= _MAX_COMPARED:
            return self._owners
        keys = np.concatenate([_keys(job.numbered.excerpt, True) for job in candidate.jobs])
        starts = self._keys.searchsorted(keys)
        counts = self._keys.searchsorted(keys, "right") - starts
        rows = np.arange(counts.sum()) + np.repeat(starts - counts.cumsum() + counts, counts)
        hits = np.bincount(self._owner_of[rows], minlength=len(self._owners))
        # If too many are about equally alike, none of them can be told to be the one.
        alike = np.flatnonzero(hits > hits.max() * 0.75)
        found = [self._owners[at] for at in alike] if len(alike) <= _MAX_COMPARED else []
        processes = _processes(candidate.sources)
        named = [owner for each in processes for owner in self._by_process.get(each, [])[:_MAX_COMPARED]]
        return list(dict.fromkeys(found + named))


def _processes(sources: Iterable[Source]) -> set[tuple[str, int]]:
    return {process for source in sources for process in processes_of(source)}


def _keys(excerpt: Excerpt, as_candidate: bool) -> np.ndarray:
    if as_candidate not in (known := _KNOWN_KEYS.setdefault(excerpt, {})):
        known[as_candidate] = _make_keys(excerpt, as_candidate)
    return known[as_candidate]


def _make_keys(excerpt: Excerpt, as_candidate: bool) -> np.ndarray:
    """A number for each step and loss, to two decimals or else two digits. Step 0 stands for any."""
    keys = [np.empty(0)]
    for series in (each for name, each in excerpt.series.items() if name != names.LR):
        with np.errstate(all="ignore"):
            size = np.clip(np.nan_to_num(np.abs(series.values)), 1e-9, 99)
        power = np.minimum(np.floor(np.log10(size)) + 1, 0)
        code, steps = np.round(size * 10 ** (2 - power)) - power * 1e4, series.steps % 2**30
        if as_candidate:
            keys += [code, *((steps + shift) * 1e5 + code for shift in SHIFTS)]
        else:
            keys.append(steps * 1e5 + code if excerpt.unit == "step" else code)
    return np.concatenate(keys).astype(np.int64)
