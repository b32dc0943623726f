"""`dmon profile`: where a step's time goes, from the log or else from sampling, and the JSON that says so."""

import time
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from dmon.actions.stacks import find_target
from dmon.actions.status import VERSION, strict
from dmon.catalog import Query
from dmon.errors import InputError
from dmon.model.run import Run
from dmon.model.run_at import RunAt
from dmon.model.timeline import LATEST
from dmon.profile import build
from dmon.profile.values import PAUSES, PHASES, Profile
from dmon.stacks import search
from dmon.stacks.sampled import profile_of
from dmon.stacks.target import look_at, nothing_found
from dmon.stacks.values import ANSWER_S, Look

SAMPLE_S, LONGEST_S = 5, 600
# A node looks for two thirds of its time, and py-spy falls behind on a busy one.
LIMIT_PER_S = 2
_NEEDS_A_LOG = "--steps needs a log with profile records, as dmon run and python -m harness write."


@dataclass(frozen=True)
class Wanted:
    """Which part of a log to sum, or else for how long to sample."""

    steps: tuple[int, int] | None = None
    rank: int | None = None
    seconds: int = SAMPLE_S

    @property
    def look(self) -> Look:
        return Look(ANSWER_S + LIMIT_PER_S * self.seconds, self.seconds)


def of_pid(pid: int, wanted: Wanted) -> Profile:
    if wanted.steps:
        raise InputError(_NEEDS_A_LOG)
    if profile := profile_of(search.look_at_pid(pid, wanted.look), wanted.seconds, wanted.rank):
        return profile
    raise InputError(search.NO_RANK_BELOW.format(pid))


def of_query(query: Query, wanted: Wanted, notices: list[str]) -> Profile:
    """A run that has no profile and cannot be sampled any more gives one with only a note."""
    target, run = find_target(query, notices)
    if run and (logged := _logged(run, wanted)):
        return logged
    if wanted.steps:
        raise InputError(_NEEDS_A_LOG)
    has_ended = target.has_ended or (target.job is not None and not (target.job.active or target.job.queued))
    if run and has_ended:
        return _none(f"{target.name} has ended, and its log holds no profile.")
    if profile := profile_of(look_at(target, wanted.look), wanted.seconds, wanted.rank):
        return profile
    if run is None:
        raise InputError(nothing_found(target, "profile"))
    return _none(f"{target.name} holds no profile. {nothing_found(target, 'profile')}")


def _logged(run: Run, wanted: Wanted) -> Profile | None:
    at = RunAt(run, LATEST, time.time())
    with np.errstate(all="ignore"):
        profile = build.of_run(at, wanted.steps, wanted.rank)
        whole = profile or build.of_run(at)
    if whole and not profile:
        of_rank = "" if wanted.rank is None else f" of rank {wanted.rank}"
        of_steps = " for steps {:,} to {:,}".format(*wanted.steps) if wanted.steps else ""
        held = f"ranks 0 to {whole.ranks - 1}" if whole.ranks > 1 else "one rank"
        raise InputError(
            f"{run.files.name} has no profile{of_rank}{of_steps}. "
            f"It has {held}, and steps {whole.first_step:,} to {whole.last_step:,}."
        )
    return profile


def _none(reason: str) -> Profile:
    advice = "A job logs a profile from its second step on, under dmon run or python -m harness."
    return Profile("log", ranks=0, seconds=0, samples=0, lines=(), notes=(reason, advice))


def profile_json(profile: Profile) -> Any:
    fields = asdict(profile)
    if difference := profile.difference:
        phase = difference.phase and dict(zip(("name", "share"), difference.phase, strict=True))
        fields["difference"]["phase"] = phase
    periods = [period | _split(period["phases"]) for period in fields["periods"]]
    return strict({"v": VERSION, **fields, **_split(profile.phases), "periods": periods})


def _split(shares: dict[str, float] | None) -> dict[str, Any]:
    """The pauses are part of `other`, so they stand apart from the phases, which add up to 1."""
    groups = {"phases": PHASES, "pauses": PAUSES}
    return {key: shares and {name: shares.get(name, 0.0) for name in names} for key, names in groups.items()}
