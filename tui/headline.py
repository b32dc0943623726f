"""The sentences that say how a run is doing, for the screen and the reports alike."""

from typing import Literal, TypeAlias

from dmon import words
from dmon.snapshot import ENDED, Snapshot
from tui import figures

Tone: TypeAlias = Literal["good", "calm", "warning", "bad"]

# When several alerts are open, the first of these kinds leads.
_GRAVEST_FIRST = (
    "nan_loss",
    "straggler",
    "data_stall",
    "vram_growth",
    "slowdown",
    "loss_spike",
    "gpu_throttle",
    "vram_high",
)


def headline(run: Snapshot) -> tuple[Tone, str]:
    """The answer to: is my job all right, and if not, which rank and why?"""
    if run.diagnosis:
        return (
            "warning" if run.state == "stopped" else "bad",
            f"{run.diagnosis.message} {run.diagnosis.advice}",
        )
    if run.state == "silent":
        return "warning", run.remark or "Silent."
    if run.state in ENDED:
        at = "" if run.step is None or run.step_unit == "reading" else f" at {run.step_unit} {run.step:,}"
        return "good" if run.state == "finished" else "bad", f"{words.sentence(run.state)}{at}.{_past(run)}"
    if alerts := sorted(run.open_alerts, key=lambda alert: _GRAVEST_FIRST.index(alert.kind)):
        more = f" (and {words.counted(len(alerts) - 1, 'more alert')})" if len(alerts) > 1 else ""
        return "bad" if alerts[0].kind == "nan_loss" else "warning", alerts[0].message + more
    if run.remark or run.state != "running":
        return "calm", run.remark or f"Starting: no step yet{' in this attempt' if run.attempts > 1 else ''}."
    return "good", f"Nothing looks wrong.{_past(run)}"


def progress(run: Snapshot) -> str:
    if run.step is None:
        return "no step yet"
    total = f" / {run.total_steps:,}" if run.total_steps and run.step_unit != "reading" else ""
    return (
        words.counted(len(run.loss), "reading")
        if run.step_unit == "reading"
        else f"{run.step_unit} {run.step:,}{total}"
    )


def size_of_job(run: Snapshot) -> str | None:
    hosts = {rank.host for rank in run.ranks if rank.host}
    world = run.world_size or (len(run.ranks) if len(run.ranks) > 1 else None)
    if world is None:
        return None
    all_known = len(run.ranks) == world and all(rank.host for rank in run.ranks)
    return words.counted(world, "rank") + (
        f" on {len(hosts):,} nodes" if len(hosts) > 1 and all_known else ""
    )


def _past(run: Snapshot) -> str:
    parts = []
    if run.attempts > 1:
        kept = "" if run.goodput is None else f", goodput {figures.percent(run.goodput)}"
        parts.append(f" {run.attempts:,} attempts, {words.counted(run.steps_lost, 'step')} lost{kept}.")
    if run.alerts:
        last = run.alerts[-1]
        parts.append(
            f" {words.counted(len(run.alerts), 'alert')} on the way, the last at step "
            f"{last.step:,}: {last.kind}."
        )
    return "".join(parts)
