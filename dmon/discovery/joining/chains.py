"""Finds the jobs that continue each other. Where a job fits several, or several fit one, none is joined."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import PurePath

import numpy as np

from dmon.discovery import commands
from dmon.discovery.files import SourceKind
from dmon.discovery.joining.continuation import (
    HELD_BACK_LINES,
    Continuation,
    begins_late,
    checkpoint_folder,
    continuation,
    is_same_path,
    named_save,
)
from dmon.discovery.joining.ends import may_be_resumed
from dmon.discovery.joining.job_names import JobName, is_in_folders, job_name
from dmon.discovery.joining.settings import Settings, compare_settings
from dmon.discovery.joining.sources import KINDS, Experiment, Job, Source

# Among more printed logs of one name than this, none is parsed unless a quick search shows a resumed one.
_FEW_LOGS = 32
# A job that could continue more than this many is one of a sweep.
_MAX_CANDIDATES = 32


@dataclass(eq=False)
class _Link:
    """A job, by one of its sources, and the links that are found before and after it."""

    job: Job
    source: Source
    name: JobName
    before: "_Link | None" = None
    why: Continuation = field(default=Continuation((), False))
    after: "list[_Link]" = field(default_factory=list)


def join_chains(experiments: list[Experiment]) -> list[Experiment]:
    """Each kind of source gets its turn, since a Trainer's event files may tell what its output does not."""
    of_job = {job: experiment for experiment in experiments for job in experiment.jobs}
    for kind in KINDS[:-1]:
        for family in _families(list(of_job), kind):
            for link in _linked(family):
                assert link.before
                first, then = of_job[link.before.job], of_job[link.job]
                if first is not then and first.jobs[-1] is link.before.job and then.jobs[0] is link.job:
                    _continue(first, then, link)
                    of_job |= dict.fromkeys(then.jobs, first)
    return list(dict.fromkeys(of_job.values()))


def _continue(first: Experiment, then: Experiment, link: _Link) -> None:
    link.job.lead.evidence, link.job.lead.resumed_from = link.why.evidence, link.why.resumed_from
    for source in then.sources:
        source.step_offset += link.why.step_offset
    first.jobs += then.jobs


def _families(jobs: list[Job], kind: SourceKind) -> list[list[_Link]]:
    """Those whose names differ only in a job id, a date or a running number."""
    families: defaultdict[str, list[_Link]] = defaultdict(list)
    for job in jobs:
        if source := next((each for each in job.sources if each.files.kind == kind), None):
            name = job_name(source.files.name)
            families[name.family].append(_Link(job, source, name))
    return [family for family in families.values() if len(family) > 1 and _may_hold_a_chain(family)]


def _may_hold_a_chain(family: list[_Link]) -> bool:
    if len(family) <= _FEW_LOGS or family[0].source.files.kind == "tensorboard":
        return True
    return any(may_be_resumed(entry) for link in family for entry, _, _ in link.source.logs)


def _linked(family: list[_Link]) -> list[_Link]:
    """The links that have one before them, oldest first."""
    links = _in_order([link for link in family if link.source.has_steps])
    # The steps that each has passed through, as its chain counts them.
    firsts, lasts = np.empty((2, len(links)))
    tasks = np.array([-1 if link.name.task is None else link.name.task for link in links])
    for index, link in enumerate(links):
        excerpt, main = link.source.excerpt, link.source.excerpt.main
        if begins_late(excerpt) or excerpt.resume:
            start = main.first if begins_late(excerpt) else (excerpt.resume and excerpt.resume.step) or np.nan
            reach = (HELD_BACK_LINES if excerpt.resume else 2) * max(main.stride, 1)
            fits = ~((firsts[:index] > start + 1) | (lasts[:index] < start - reach))
            # Where an array has been submitted again, each task continues its own.
            own = tasks[:index] == tasks[index]
            _link_to_one_of([links[at] for at in np.flatnonzero(fits & own if own.any() else fits)], link)
        reached = max([main.last + 2 * main.stride, *(step for step, _ in excerpt.saves)])
        reached = -np.inf if excerpt.has_reached_total else reached
        firsts[index], lasts[index] = _first(link), reached + link.why.step_offset
    branched = [link for link in links if link.before and len(link.before.after) > 1]
    # A job that began where the branches do is one more of them.
    branched += [each.before for each in branched if each.before and _first(each.before) == _first(each)]
    for link in branched:
        link.before = None
    linked = [link for link in links if link.before]
    return _with_stepless([link for link in family if not len(link.source.excerpt.main)], linked, links)


def _first(link: _Link) -> float:
    return link.source.excerpt.main.first + link.why.step_offset


def _in_order(links: list[_Link]) -> list[_Link]:
    if all(link.source.excerpt.main.timed for link in links):
        return sorted(links, key=lambda link: (link.source.excerpt.main.times[0], _place(link)))
    return sorted(links, key=_place)


def _place(link: _Link) -> tuple[int, int, float, str]:
    main = link.source.excerpt.main
    return link.name.number or 0, link.name.task or 0, main.first if len(main) else 0, link.source.files.name


def _link_to_one_of(earlier: list[_Link], link: _Link) -> None:
    later = link.source
    if len(earlier) > _MAX_CANDIDATES:
        earlier = [each for each in earlier if not each.after]
    if len(earlier) > _MAX_CANDIDATES:
        earlier = [each for each in earlier if named_save(each.source.excerpt, later.excerpt)][
            -_MAX_CANDIDATES:
        ]
    found = {each: why for each in earlier if (why := _continuation(each, link))}
    if any(not why.is_past for why in found.values()):
        found = {each: why for each, why in found.items() if not why.is_past}
    else:
        found = {each: why for each, why in found.items() if not each.after}
    # The job whose checkpoint it names, or a later one that began there too and got no further.
    certain = [each for each in found if found[each].is_certain]
    retries = [each for each in found if each.before in certain]
    # A job that another has continued already is the right one only if nothing else fits.
    best = [each for each in certain + retries if not each.after] or certain
    best = best or [each for each in found if not each.after] or list(found)
    if len(set(best)) == 1:
        link.before, link.why = best[0], found[best[0]]
        best[0].after.append(link)
    else:
        # It has begun where a job that continues one of them did, so that job is only a branch.
        for each in (each for each in best if any(_first(other) == _first(link) for other in each.after)):
            each.after.append(link)


def _continuation(earlier: _Link, later: _Link) -> Continuation | None:
    one, other = earlier.source, later.source
    if earlier.name.task != later.name.task and earlier.name.number != later.name.number:
        return None
    apart_s = other.files.modified - one.files.modified
    found = continuation(one.excerpt, other.excerpt, earlier.why.step_offset, apart_s)
    if not found or not _is_same_experiment(earlier, later, found.is_certain):
        return None
    if earlier.name.task != later.name.task:
        # An array is a sweep, unless as in --array=0-9%1 each task goes on with the work of the last.
        is_next = (later.name.task or 0) > (earlier.name.task or 0)
        goes_further = other.excerpt.main.first + found.step_offset > _first(earlier)
        is_shown = found.is_certain or compare_settings(earlier.job, later.job) is Settings.EQUAL
        return found if is_next and goes_further and is_shown else None
    # Two jobs from one checkpoint are fine-tunes, unless the first of them is of a chain.
    if other.excerpt.main.first + found.step_offset == _first(earlier) and not earlier.before:
        return found if found.is_certain else None
    if one.files.kind == "observer" and commands.in_turn([one.files.path, other.files.path]):
        return None
    return found


def _is_same_experiment(earlier: _Link, later: _Link, is_certain: bool) -> bool:
    if not is_certain and _resumes_its_own(earlier, later):
        return False
    return compare_settings(earlier.job, later.job).allow_a_join(is_certain)


def _resumes_its_own(earlier: _Link, later: _Link) -> bool:
    """As where run_2.log resumes from runs/2/, or a requeued job has overwritten its log."""
    before, resume = earlier.source.excerpt, later.source.excerpt.resume
    if not (resume and resume.path):
        return False
    used = [path for _, path in before.saves] + ([before.resume.path] if before.resume else [])
    folders = (checkpoint_folder(path) for path in used if path)
    if any(is_same_path(folder, checkpoint_folder(resume.path)) for folder in folders):
        return False
    numbers = ((earlier.name.number, later.name.number), (earlier.name.task, later.name.task))
    return any(own is not None and own != other and is_in_folders(own, resume.path) for other, own in numbers)


def _with_stepless(stepless: list[_Link], linked: list[_Link], links: list[_Link]) -> list[_Link]:
    """Adds the jobs that died before their first step, or have not come to it yet."""
    for link in sorted(stepless, key=_place):
        excerpt = link.source.excerpt
        if (
            link.name.number is None
            or link.source.files.kind != "printed"
            or not (excerpt.resume or excerpt.has_failed)
        ):
            continue
        place = _place(link)
        older = {each for each in links if each.name.task == link.name.task and _place(each) < place}
        spanned = [each for each in linked if each.before in older and each not in older]
        ends = [each for each in older if excerpt.resume and not each.after and _resumes(link, each)]
        ends = [each for each in ends if _may_follow(each, link)]
        before = spanned[0].before if len(spanned) == 1 else None
        if before and _is_failed_link(link, spanned[0]) and _may_follow(before, link):
            link.why = Continuation(("failed between two of its jobs",), False)
            spanned[0].before = link
            linked.insert(linked.index(spanned[0]), link)
        elif len(ends) == 1 and not spanned:
            before, link.why = ends[0], Continuation(("says that it resumes from its checkpoint",), False)
            before.after.append(link)
            linked.append(link)
        else:
            continue
        link.before = before
        links.append(link)
    return linked


def _may_follow(earlier: _Link, stepless: _Link) -> bool:
    earlier = _with_steps(earlier)
    names_its_checkpoint = named_save(earlier.source.excerpt, stepless.source.excerpt) is not None
    return _is_same_experiment(earlier, stepless, names_its_checkpoint)


def _with_steps(link: _Link) -> _Link:
    """The link itself, or the nearest one before it that has steps."""
    while link.before and not len(link.source.excerpt.main):
        link = link.before
    return link


def _is_failed_link(link: _Link, following: _Link) -> bool:
    """Slurm's default name is that of any job, so there the output must be alike too."""
    excerpt, is_any_jobs = link.source.excerpt, PurePath(link.name.family).name == "slurm-#"
    openings = [{each.opening for each in one.ends} - {b""} for one in (excerpt, following.source.excerpt)]
    return excerpt.has_failed and bool(excerpt.resume or not is_any_jobs or openings[0] & openings[1])


def _resumes(link: _Link, earlier: _Link) -> bool:
    """Whether a job without a step says that it resumes from where an unfinished one got to."""
    earlier = _with_steps(earlier)
    excerpt, before = link.source.excerpt, earlier.source.excerpt
    if not (excerpt.resume and excerpt.resume.is_stated and before.has_failed) or before.has_reached_total:
        return False
    if excerpt.resume.path and before.saves:
        return named_save(before, excerpt) in before.saves[-2:]
    step = (excerpt.resume.step or 0) - earlier.why.step_offset
    return (
        before.main.first - before.main.stride <= step <= before.main.last + before.main.stride and step > 0
    )
