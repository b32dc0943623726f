"""Alerts on the loss: one that is not finite, and one that jumps."""

import math
from collections.abc import Iterator

import numpy as np

from dmon.health.alerts import blocks
from dmon.health.alerts.blocks import BLOCK, LASTING_READINGS
from dmon.health.alerts.nan_lead_up import lead_up
from dmon.health.results import Alert
from dmon.model.attempt import Attempt
from dmon.model.curve import Curve, Floats
from dmon.model.run import Run
from parsers import names
from parsers.events import NonFinite

# NaNs that fewer finite readings than this separate are one episode.
NAN_GAP = 3

# The loss's usual jitter is taken from the changes between this many readings, and the largest few are left
# out, so that one spike does not hide the next.
JITTER_READINGS, JITTER_QUANTILE = 100, 0.95
# A spike makes that rise within this many readings.
JUMP_READINGS = 3
# Fewer readings than this show too little of the jitter.
MIN_READINGS = 20
# A spike rises by four times the jitter, which is 11 standard deviations of normal noise; by a quarter of the
# loss; and by a twentieth of the first loss, below which it is noise on a curve that has flattened.
SPIKE_JITTERS, SPIKE_SHARE, SPIKE_SHARE_OF_FIRST = 4.0, 0.25, 0.05
# Some healthy curves jump often, as at hard batches. Of the largest rises of each of this many blocks, take
# the third largest: a spike rises three times as far. So two spikes do not hide a third.
JUMP_BLOCKS, USUAL_JUMP_PLACE, SPIKE_JUMPS = 100, 3, 3.0
# Or else it stays up for this many readings.
STAYED_READINGS = 2 * BLOCK


def nan_loss(run: Run, attempt: Attempt, from_step: float) -> Iterator[Alert]:
    loss = blocks.from_step(attempt.curve(names.LOSS), from_step)
    for began, _, ended in blocks.stretches(~np.isfinite(loss.mean), gap=NAN_GAP):
        step = int(loss.step[began])
        rank = _first_rank(attempt, step, int(loss.count[began]))
        where = "" if rank is None else f", first on {run.describe_rank(rank)}"
        what = "NaN" if math.isnan(loss.mean[began]) else "infinite"
        message = f"The loss became {what} at step {step:,}{where}{_lead_up(attempt, step, rank)}."
        yield Alert("nan_loss", rank, step, step, blocks.step_at(loss, ended), message, metric=names.LOSS)


def _first_rank(attempt: Attempt, step: int, reporting: int) -> int | None:
    """A rank is named only if the others' loss was still finite."""
    sources = {rank: attempt.source_of(rank, names.LOSS, step) for rank in attempt.tables}
    bad = [rank for rank, source in sources.items() if source and not math.isfinite(source[2])]
    if len(bad) != 1 or reporting > 1:
        return bad[0] if len(bad) == 1 else None
    # With `--log-every`, each rank still logs its first NaN. So one that has passed this step had none in it.
    return bad[0] if _others_have_passed(attempt, bad[0], step) and _record(attempt, bad[0], step) else None


def _others_have_passed(attempt: Attempt, rank: int, step: float) -> bool:
    others = (other for other in attempt.tables_by_rank(names.LOSS) if other != rank)
    return any(attempt.rank_curve(other, names.LOSS).step[-1] > step for other in others)


def _record(attempt: Attempt, rank: int, step: int) -> NonFinite | None:
    records = attempt.procs[rank].nonfinite if rank in attempt.procs else []
    return next((record for record in reversed(records) if record.step == step and not record.skipped), None)


def _lead_up(attempt: Attempt, step: int, rank: int | None) -> str:
    """The batch, or the gradient of the step before if it began there."""
    if _record(attempt, first := min(attempt.procs, default=0), step - 1) and rank is None:
        return lead_up(attempt, step, None, None) or f", after the gradient norm at step {step - 1:,}"
    return lead_up(attempt, step, _record(attempt, first if rank is None else rank, step), rank)


def nan_in_checkpoint(run: Run, attempt: Attempt, from_step: float) -> Iterator[Alert]:
    """The last update can spoil the weights with no loss to show it, and no loss shows a spoiled buffer."""
    saves = [each for proc in attempt.procs.values() for each in proc.checkpoints if each.weights]
    ended: float = -math.inf
    for save in sorted((each for each in saves if each.finite is False), key=lambda each: each.step):
        if save.step < ended:
            continue
        ended = min((each.step for each in saves if each.finite and each.step > save.step), default=math.inf)
        loss = attempt.curve(names.LOSS)
        after = int(loss.step.searchsorted(save.step, "right"))
        # A NaN loss next to it has an alert of its own.
        if np.isfinite(loss.mean[max(after - 1, 0) : after + 1]).all():
            message = f"The checkpoint of step {save.step:,} holds NaN ({save.path})."
            end_step = None if ended == math.inf else int(ended)
            yield Alert("nan_loss", None, save.step, save.step, end_step, message)


def _usual_count(loss: Curve) -> Floats:
    """For each block, the most ranks that reported a step of the block before."""
    return blocks.quantiles(blocks.windows_before(loss.count, BLOCK)[::BLOCK], 1)


def loss_spike(run: Run, attempt: Attempt, from_step: float) -> Iterator[Alert]:
    whole = attempt.curve(names.LOSS)
    loss = blocks.from_step(whole, from_step, blocks.LOOKBACK + JUMP_BLOCKS * BLOCK)
    if len(loss) <= MIN_READINGS:
        return
    values = np.where(np.isfinite(loss.mean), loss.mean, np.nan)
    usual = blocks.quantiles(blocks.windows_before(values, BLOCK)[::BLOCK], 0.5)
    # Only some ranks may have reported a step: the newest one, or the spike that a thinned log keeps. The
    # others are taken to be at the usual level, so that one rank's loss does not pass for the job's.
    share = loss.count / np.repeat(_usual_count(loss), BLOCK)[: len(values)]
    partial = np.flatnonzero(share < 1)
    values[partial] -= (1 - share[partial]) * (values[partial] - usual[partial // BLOCK])
    rises = np.diff(values, prepend=np.nan)
    changes = blocks.windows_before(np.abs(rises), JITTER_READINGS)[::BLOCK]
    jitter = SPIKE_JITTERS * blocks.quantiles(changes, JITTER_QUANTILE)
    margin = np.maximum(jitter, SPIKE_SHARE * np.abs(usual))
    margin = np.maximum(margin, SPIKE_SHARE_OF_FIRST * abs(np.nan_to_num(whole.mean[0], posinf=0, neginf=0)))
    above = values > np.repeat(usual + margin, BLOCK)[: len(values)]
    # A loss that climbs steadily leaves the last block's median behind too, but never jumps.
    lately = np.fmin.reduce(blocks.windows_before(values, JUMP_READINGS), axis=1)
    above &= values - lately > np.repeat(jitter, BLOCK)[: len(values)]
    jumps = np.nan_to_num(np.fmax.reduce(blocks.in_blocks(rises), axis=1))
    clear_from: float = MIN_READINGS
    for row in np.flatnonzero(above).tolist():
        if row < clear_from:
            continue
        block, level = row // BLOCK, usual[row // BLOCK]
        earlier = np.sort(jumps[max(block - JUMP_BLOCKS, 0) : block])
        usual_jump = earlier[-USUAL_JUMP_PLACE] if len(earlier) >= USUAL_JUMP_PLACE else 0.0
        rise, seen = max(margin[block], SPIKE_JUMPS * usual_jump), row
        if rise >= values[row] - level:
            # However often the curve jumps, it is news when it stays up.
            rise, seen = margin[block], row + STAYED_READINGS - 1
        # A loss that has always been 0, as a policy's may be, gives no measure of what is a large rise.
        if not rise or seen >= len(values) or not (values[row : seen + 1] > level + rise / 2).all():
            continue
        back = values[row : row + LASTING_READINGS + 1] <= level + rise / 2
        length, lasting = blocks.end_of_change(back, LASTING_READINGS)
        if loss.count[row] > 1:
            alone = loss[row : row + 1].mean_of_others[0] <= level + rise / 2
        else:
            alone = share[row] < 1 and _others_have_passed(attempt, int(loss.high_rank[row]), loss.step[row])
        rank = int(loss.high_rank[row]) if alone else None
        where = "" if rank is None else f", on {run.describe_rank(rank)} alone"
        step, end_step = int(loss.step[row]), blocks.step_at(loss, None if length is None else row + length)
        message = f"The loss jumped from {level:.4g} to {loss.mean[row]:.4g} at step {step:,}{where}."
        yield Alert("loss_spike", rank, step, int(loss.step[seen]), end_step, message, lasting=lasting)
        # Two blocks later the usual level is the new one, and a further jump is measured from that.
        clear_from = row + min(length or math.inf, 2 * BLOCK)
