"""`dmon status`: reads each run once, and gives the JSON that docs/commands.md defines."""

import math
import time
from collections.abc import Iterator
from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np

from dmon.catalog import Query, read_runs
from dmon.catalog.tasks import JobMatcher
from dmon.health.results import Alert, NanOrigin
from dmon.model.curve import Summary
from dmon.model.run import Run
from dmon.model.run_at import RunAt
from dmon.model.timeline import LATEST, Moment, moment_at_step
from dmon.output.ending import last_line
from dmon.probes.reading import GpuReading
from dmon.slurm.jobs import SlurmJob
from dmon.snapshot import Headline, RankView, Snapshot
from dmon.snapshot.slurm_state import ending_of, with_job_id, with_slurm_state
from parsers import names

VERSION = 1
_GPU_FIELDS = ("host", *(field.name for field in fields(GpuReading)))


def read_status(
    query: Query, at_step: int | None, replayed: bool, notices: list[str]
) -> Iterator[tuple[Run, Snapshot, Moment]]:
    """A run that is `replayed` is reported as it was at its last record, however long ago that was."""
    matcher = JobMatcher(query) if query.job else None
    for opened in read_runs(query, notices):
        run = opened.run
        moment = LATEST if at_step is None else moment_at_step(run, at_step)
        snapshot = opened.snapshot(run.last_write if replayed else time.time(), moment)
        job_id = matcher.job_of(run.files) if matcher else None
        if job_id and at_step is None:
            snapshot = with_slurm_state(snapshot, query.job_behind(run.files, job_id, run.last_write), run)
            if snapshot.failed_without_cause and snapshot.remark and (line := last_line(query.outputs)):
                snapshot = replace(snapshot, remark=f"{snapshot.remark} Last line: {line}")
        yield run, with_job_id(snapshot, job_id), moment


def run_report(run: Run, snapshot: Snapshot, moment: Moment = LATEST) -> dict[str, Any]:
    at, tokens = RunAt(run, moment, time.time()), snapshot.tokens
    return {
        "name": snapshot.name,
        "label": run.files.label,
        "path": str(snapshot.path),
        "format": snapshot.format,
        "state": snapshot.state,
        "job_id": snapshot.job_id,
        "world_size": snapshot.world_size,
        "step": None if snapshot.step_unit == "reading" else snapshot.step,
        "step_unit": snapshot.step_unit,
        "total_steps": snapshot.total_steps,
        "eta_s": snapshot.eta_s,
        "quiet_s": snapshot.quiet_s,
        "attempts": snapshot.attempts,
        "steps_lost": snapshot.steps_lost,
        "goodput": snapshot.goodput,
        "loss": _summary(Summary.of(snapshot.loss.mean)),
        "eval_loss": _summary(Summary.of(snapshot.eval_loss.mean)),
        "headline": _headline(snapshot.headline) if snapshot.headline else None,
        "metrics": {name: asdict(each) for name, each in metric_summaries(run, moment).items()},
        "config": snapshot.config,
        "tokens_per_s": tokens.job if tokens else None,
        "tokens_per_s_per_device": tokens.per_device if tokens else None,
        "mfu": snapshot.mfu.share if snapshot.mfu else None,
        "mfu_source": snapshot.mfu.source if snapshot.mfu else None,
        "ranks": [_rank(rank, at, snapshot) for rank in snapshot.ranks],
        "alerts": [alert_report(alert) for alert in snapshot.alerts],
        "notes": [{"step": note.step, "message": note.text} for note in snapshot.notes],
        "diagnosis": asdict(snapshot.diagnosis) if snapshot.diagnosis else None,
        "nan": _nan(snapshot.nan) if snapshot.nan else None,
        "checkpoint": asdict(snapshot.checkpoint) if snapshot.checkpoint else None,
        "bad_lines": snapshot.bad_lines,
        "notices": snapshot.notices,
        "parts": [asdict(part) | {"path": str(part.path)} for part in snapshot.parts],
    }


def metric_summaries(run: Run, moment: Moment = LATEST, only_own: bool = False) -> dict[str, Summary]:
    """Each metric's mean over the ranks. `only_own` leaves out those that a report has a place for."""
    at = RunAt(run, moment, time.time())
    left_out = names.ALL | {at.eval_loss_name} if only_own else ()
    with np.errstate(all="ignore"):
        found = {name: Summary.of(at.curve(name).mean) for name in at.metric_names if name not in left_out}
    return {name: summary for name, summary in found.items() if summary}


def queued_report(job: SlurmJob) -> dict[str, Any]:
    """For a job that has printed no training lines."""
    state, found = ("queued" if job.queued else "starting", None) if job.active else ending_of(job)
    unknown = (
        *("path", "format", "world_size", "step", "step_unit", "total_steps", "eta_s", "quiet_s", "goodput"),
        *("loss", "eval_loss", "tokens_per_s", "tokens_per_s_per_device"),
        *("mfu", "mfu_source"),
        *("label", "headline", "config", "nan", "checkpoint"),
    )
    return {
        **dict.fromkeys(unknown),
        **dict.fromkeys(("attempts", "steps_lost", "bad_lines"), 0),
        "name": f"job {job.id}",
        "state": state,
        "diagnosis": asdict(found) if found else None,
        "job_id": job.id,
        "metrics": {},
        "ranks": [],
        "alerts": [],
        "notes": [],
        "parts": [],
        "notices": [job.summary],
    }


def document(runs: list[dict[str, Any]]) -> Any:
    return strict({"v": VERSION, "runs": runs})


def alert_report(alert: Alert) -> dict[str, Any]:
    return {name: getattr(alert, name) for name in ("kind", "rank", "step", "end_step", "message")}


def strict(value: Any) -> Any:
    """The value with each number that JSON lacks spelled as the log format spells it."""
    if isinstance(value, dict):
        return {key: strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [strict(each) for each in value]
    return str(float(value)) if isinstance(value, float) and not math.isfinite(value) else value


def _rank(rank: RankView, at: RunAt, snapshot: Snapshot) -> dict[str, Any]:
    vram = rank.vram_bytes
    return {
        "rank": rank.rank,
        "host": rank.host,
        "state": rank.state,
        "step": None if snapshot.step_unit == "reading" else rank.step,
        "loss": _summary(at.rank_loss(rank.rank)),
        "tokens_per_s": rank.tokens_per_s,
        "vram_bytes": round(vram) if vram is not None and math.isfinite(vram) else None,
        "vram_source": None if vram is None else "driver" if rank.logged_vram_bytes is None else "log",
        "ram_bytes": rank.ram_bytes,
        "gpu": {name: getattr(rank.gpu, name) for name in _GPU_FIELDS} if rank.gpu else None,
        "memory": asdict(rank.memory) if rank.memory else None,
    }


def _headline(headline: Headline) -> dict[str, Any]:
    return {name: getattr(headline, name) for name in ("name", "goal", "last", "best", "best_step")}


def _nan(origin: NanOrigin) -> dict[str, Any]:
    shown: tuple[str, ...] = ("step", "ranks", "samples", "grad_norm", "loss_scale", "module", "saved")
    shown += ("samples_before", "blow_up_step")
    return {name: getattr(origin, name) for name in shown}


def _summary(summary: Summary | None) -> dict[str, Any] | None:
    return asdict(summary) if summary else None
