"""Gathers where a NaN began and what led up to it, and words that as a diagnosis's evidence and advice."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from dmon import words
from dmon.health.alerts.nan_lead_up import blow_up_step, lead_up, samples_phrase, weights_before
from dmon.health.failure.causes import ADVICE
from dmon.health.results import Alert, Diagnosis, Evidence, NanOrigin, SoundCheckpoint
from dmon.model.attempt import Attempt
from dmon.model.reading.rank_process import RankProcess
from dmon.model.run_at import RunAt
from parsers import names
from parsers.events import NonFinite

# The readings of the gradient norm and the loss scale that are shown. They fit a line of 80 columns.
SHOWN_READINGS = 6
SHOWN_SAMPLES = 64
_SCALE_NAMES = ("loss_scale", "grad_scale")
Series = tuple[tuple[int, float], ...]


def nan_origin(at: RunAt, alerts: list[Alert], found: Diagnosis | None = None) -> NanOrigin | None:
    """That of the stop by `--stop-on-nan` or by the script's own check, or else of the latest NaN."""
    if stops := _stop_records(at, at.attempt):
        return _of_stop(at, stops)
    own = [alert for alert in alerts if alert.kind == "nan_loss" and alert.attempt == at.attempt.number]
    lasting = [alert for alert in own if alert.end_step is None]
    if not lasting and found and (unfinished := _unfinished(at, found)):
        rank, record = unfinished
        return _with_file(_origin(at, record.step, [] if rank is None else [rank], record), record)
    # One with no metric is on a checkpoint, and tells less.
    lasting.sort(key=lambda alert: alert.metric is None)
    return _of_alert(at, (lasting or own[-1:])[0]) if own else None


def stopped_on_nan(at: RunAt) -> Diagnosis | None:
    if not (stops := _stop_records(at, at.attempt)):
        return None
    ranks, (proc, record) = _origins(stops), _leading(stops)
    rank = ranks[0] if len(ranks) == 1 else None
    message = f"Stopped on NaN at step {record.step:,}{_where(at, ranks)}."
    if (began := blow_up_step(at.attempt, record.step)) is not None:
        message += f" The loss had been blowing up from step {began:,}."
    message += f" {record.detail}" if record.detail else ""
    evidence = Evidence(proc.path, record.line, f"{record.stopped} at step {record.step:,}")
    host = None if rank is None else proc.host
    return Diagnosis("nan_loss", rank, host, message, ADVICE["nan_loss"], (evidence,), module=record.module)


def found_by_repeating(at: RunAt, found: Diagnosis | None) -> Diagnosis | None:
    """A script's own check may exit without a word, and `--stop-on-nan` has then found the reason."""
    if found is None or found.cause != "exception":
        return found
    searched = [rank for rank, proc in at.attempt.procs.items() if proc.unfinished and proc.unfinished.detail]
    if not searched or found.rank not in (None, *searched):
        return found
    return replace(found, cause="nan_loss", message=f"The script ended the job{_where(at, searched)}.")


def with_unfinished_step(at: RunAt, found: Diagnosis) -> Diagnosis:
    """For a job that the script's own check of its loss has ended."""
    if not (unfinished := _unfinished(at, found)):
        return found
    rank, record = unfinished
    added = f"It showed in step {record.step:,}{lead_up(at.attempt, record.step, record, rank)}."
    message = " ".join(filter(None, (found.message, added, record.detail)))
    advice = _use_file(record.saved, bool(record.repeated)) if record.saved else found.advice
    return replace(found, message=message, advice=advice, module=record.module)


def _unfinished(at: RunAt, found: Diagnosis) -> tuple[int | None, NonFinite] | None:
    """With its rank, unless several have failed alike, as they do on a loss that they have averaged."""
    if found.cause != "nan_loss" or not (at.ends or at.exits) or _stop_records(at, at.attempt):
        return None
    records = {rank: proc.unfinished for rank, proc in at.attempt.procs.items() if proc.unfinished}
    searched = [rank for rank, record in records.items() if record.detail]
    errors = {rank: end.error and end.error.type for rank, end in at.ends.items()}
    alike = [rank for rank in records if errors.get(rank) == errors.get(found.rank or 0)]
    ranks = searched or ([found.rank] if found.rank in records and len(alike) < len(at.procs) else alike)
    return (ranks[0] if len(ranks) == 1 else None, records[ranks[0]]) if ranks else None


def _use_file(path: str, is_repeated: bool) -> str:
    return f"{'Repeat it from' if is_repeated else 'The batch is in'} {PurePath(path).name}."


def with_stop_alerts(at: RunAt, alerts: list[Alert]) -> list[Alert]:
    """The step that `--stop-on-nan` prevents has no reading for a rule to find."""
    for attempt in at.attempts:
        if stops := _stop_records(at, attempt):
            ranks, (_, record) = _origins(stops), _leading(stops)
            own = (each for each in alerts if each.kind == "nan_loss" and each.attempt == attempt.number)
            if not any(
                (alert.end_step or math.inf) >= record.step - (attempt is not at.attempt) for alert in own
            ):
                message = (
                    f"{words.sentence(record.stopped or '')} at step {record.step:,}{_where(at, ranks)}."
                )
                rank, ended = (
                    ranks[0] if len(ranks) == 1 else None,
                    None if attempt is at.attempt else record.step,
                )
                alerts = [
                    *alerts,
                    Alert("nan_loss", rank, record.step, record.step, ended, message, attempt.number),
                ]
    return alerts


def explained(found: Diagnosis, origin: NanOrigin | None, checkpoint: SoundCheckpoint | None) -> Diagnosis:
    """Adds what is known of the NaN to its first evidence, and the way on to its advice."""
    advice = found.advice
    if checkpoint:
        advice = f"Go back to {checkpoint.path}, of step {checkpoint.step:,}."
        advice += " Check the learning rate, the data and the precision." * (
            not (origin and origin.is_observed)
        )
    if origin and origin.blow_up_step is not None:
        advice = f"{advice} Try a lower learning rate." if checkpoint else advice
    elif origin and origin.saved:
        advice = _use_file(origin.saved, origin.is_repeated)
    elif origin and origin.is_observed and not origin.is_stop:
        advice = f"{advice if checkpoint else 'No sound checkpoint is known.'} --stop-on-nan tells more."
    if origin is None or not found.evidence:
        return replace(found, advice=advice)
    first, *others = found.evidence
    lines = [first.text, *_lines(origin, checkpoint)]
    return replace(found, advice=advice, evidence=(replace(first, text="\n".join(lines)), *others))


def _lines(origin: NanOrigin, checkpoint: SoundCheckpoint | None) -> Iterator[str]:
    """A small screen keeps the last of these, so what the verdict does not say comes last."""
    if origin.samples:
        yield samples_phrase(origin.samples, SHOWN_SAMPLES)
    if origin.samples_before:
        yield f"or, in step {origin.step - 1:,}, {samples_phrase(origin.samples_before, SHOWN_SAMPLES)}"
    if checkpoint:
        yield f"last sound checkpoint: step {checkpoint.step:,}, {PurePath(checkpoint.path).name}"
    for name, series in (("loss scale", origin.loss_scale), ("grad norm", origin.grad_norm)):
        if len(shown := series[-SHOWN_READINGS:]) > 1:
            values = " ".join(f"{value:.{3 if name == 'grad norm' else 7}g}" for _, value in shown)
            yield f"{name}, steps {shown[0][0]:,} to {shown[-1][0]:,}: {values}"


def _of_stop(at: RunAt, stops: list[tuple[RankProcess, NonFinite]]) -> NanOrigin:
    ranks, (_, record) = _origins(stops), _leading(stops)
    return replace(_with_file(_origin(at, record.step, ranks, record), record), is_stop=True)


def _with_file(origin: NanOrigin, record: NonFinite) -> NanOrigin:
    is_repeated = record.module is not None if record.repeated is None else record.repeated
    return replace(origin, module=record.module, saved=record.saved, is_repeated=is_repeated)


def _of_alert(at: RunAt, alert: Alert) -> NanOrigin:
    """It may have begun a step before the alert, with the gradients."""
    records = [
        (record.step, record.loss is None or math.isfinite(record.loss), proc.rank, record)
        for proc in at.attempt.procs.values()
        for record in proc.nonfinite
        if alert.step - 1 <= record.step <= alert.step and not (record.skipped and alert.metric == names.LOSS)
    ]
    if not records:
        return _origin(at, alert.step, [] if alert.rank is None else [alert.rank], None)
    step, in_gradient, _, record = min(records, key=lambda each: each[:3])
    ranks = sorted(rank for *first, rank, _ in records if first == [step, False])
    if at.world_size == 1:
        return _origin(at, step, [0], record)
    # Averaged gradients point to no rank, and nor does a loss that all ranks lose at once.
    return _origin(at, step, [] if in_gradient or len(ranks) == at.world_size else ranks, record)


def _origin(at: RunAt, step: int, ranks: list[int], record: NonFinite | None) -> NanOrigin:
    rows = [*(record.before or ()), (step, record.grad_norm, record.loss_scale)] if record else []
    norms = tuple((each, norm) for each, norm, _ in rows if norm is not None)
    scales = tuple((each, scale) for each, _, scale in rows if scale is not None)
    scales += tuple((each, scale) for each, scale in (record and record.skipped) or () if scale is not None)
    norms = norms or _logged(at, names.GRAD_NORM, step)
    scales = scales or next(filter(None, (_logged(at, name, step) for name in _SCALE_NAMES)), ())
    began = blow_up_step(at.attempt, step)
    origin = NanOrigin(step, tuple(ranks), None, norms, scales, record is not None, blow_up_step=began)
    if record is None or began is not None or len(ranks) != 1:
        return origin
    own, before = (tuple(each) if each else None for each in (record.indices, record.indices_before))
    weights = weights_before(at.attempt, record, has_finite_peer=at.world_size != 1)
    if weights == "spoiled":
        return replace(origin, step=max(step - 1, 1), samples=before)
    return replace(origin, samples=own, samples_before=before if weights else None)


def _logged(at: RunAt, name: str, step: int) -> Series:
    """One rank's, since all have the same."""
    if not (ranks := at.attempt.tables_by_rank(name)):
        return ()
    curve = at.attempt.rank_curve(min(ranks), name).before(step + 1)[-SHOWN_READINGS:]
    return tuple(zip(map(int, curve.step), curve.mean.tolist(), strict=True))


def _stop_records(at: RunAt, attempt: Attempt) -> list[tuple[RankProcess, NonFinite]]:
    """They count once a rank has ended, since until then the batch is still being saved."""
    if attempt is at.attempt and not (at.ends or at.exits):
        return []
    procs = sorted(attempt.procs.items())
    return [(proc, record) for _, proc in procs for record in proc.nonfinite if record.stopped]


def _origins(stops: list[tuple[RankProcess, NonFinite]]) -> list[int]:
    return [proc.rank for proc, record in stops if record.origin]


def _leading(stops: list[tuple[RankProcess, NonFinite]]) -> tuple[RankProcess, NonFinite]:
    return max(stops, key=lambda stop: (bool(stop[1].origin), bool(stop[1].saved)))


def _where(at: RunAt, ranks: list[int]) -> str:
    if at.world_size == 1 or not ranks:
        return ""
    if len(ranks) == 1:
        return f", on {at.run.describe_rank(ranks[0])}"
    return ", on all ranks" if len(ranks) == at.world_size else f", on {words.ranks_phrase(ranks)}"
