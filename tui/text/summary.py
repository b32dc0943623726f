"""The sentences that say how a run is doing."""

from collections.abc import Iterator
from typing import Literal, TypeAlias

from dmon import words
from dmon.snapshot import ENDED, Snapshot
from tui.text import numbers
from tui.text.escapes import plain

Severity: TypeAlias = Literal["success", "information", "warning", "error"]

# A log is written once a second and read a little later, so a younger age would only flicker.
JUST_NOW_S = 5.0
MAX_NAME_CHARS = 20
# Of several open alerts, the verdict shows the one whose kind comes first here. Other kinds come last.
_ALERT_PRIORITY = (
    "nan_loss",
    "metric_collapse",
    "checkpoint_failed",
    "straggler",
    "data_stall",
    "vram_growth",
    "slowdown",
    "loss_spike",
    "gpu_throttle",
    "vram_high",
)
# An alert of these kinds that is still open at the end bears on the model that the run leaves.
_IN_THE_RESULT = ("nan_loss", "metric_collapse", "loss_spike", "checkpoint_failed")


def verdict_of(run: Snapshot) -> tuple[Severity, str]:
    """Whether the job is healthy, and if not, which rank is at fault and why."""
    # Whoever restarts the job should know.
    collapse = "".join(f" {alert.message}" for alert in run.open_alerts if alert.kind == "metric_collapse")
    if diagnosis := run.diagnosis:
        severity: Severity = "warning" if run.state == "stopped" else "error"
        text = f"{diagnosis.message} {diagnosis.advice}{collapse}"
        return "information" if diagnosis.planned and not collapse else severity, text
    if run.state == "silent":
        return "warning", (run.remark or "Silent.") + collapse
    if run.state in ENDED:
        at = "" if logged_step(run) is None else f" at {run.step_unit} {run.step:,}"
        text = f"{words.sentence(run.state)}{at}."
        if lasting := [alert for alert in run.open_alerts if alert.kind in _IN_THE_RESULT]:
            return "warning" if run.state == "finished" else "error", f"{text} {lasting[-1].message}"
        if run.abandoned and run.state == "finished":
            return "warning", f"{text} {run.abandoned}{_history(run)}"
        hotspot = f" {run.hotspot}" if run.hotspot and run.state == "finished" else ""
        return "success" if run.state == "finished" else "error", text + hotspot + _history(run)
    # The alerts of an attempt that has just failed are no longer the news.
    if run.remark and (run.concern == "no_steps" or run.state == "starting"):
        return "warning" if run.concern else "information", run.remark
    newest_first = reversed(run.open_alerts)
    if alerts := sorted(newest_first, key=lambda alert: (*_ALERT_PRIORITY, alert.kind).index(alert.kind)):
        more = f" (and {words.counted(len(alerts) - 1, 'more alert')})" if len(alerts) > 1 else ""
        return "error" if alerts[0].kind == "nan_loss" else "warning", alerts[0].message + more
    if run.remark or run.state != "running":
        attempt = " in this attempt" if run.attempts > 1 else ""
        return "warning" if run.concern else "information", run.remark or f"Starting: no step yet{attempt}."
    if run.hotspot:
        return "warning", f"{run.hotspot} {_last_step(run)}{_history(run)}"
    severity = "success" if run.can_show["hangs"] else "information"
    return severity, f"{_last_step(run)}{_history(run)} {coverage(run)}"


def facts(run: Snapshot) -> list[str]:
    """The run's name and state, and how far it is."""
    known = [
        run.name,
        run.state.upper(),
        run.job_id and f"job {run.job_id}",
        job_size(run),
        run.started and f"started {numbers.time_of_day(run.started)}",
        progress(run),
        run.eta_s is not None and f"ETA {words.duration(run.eta_s)}",
    ]
    return [fact for fact in known if isinstance(fact, str)]


def readings(run: Snapshot) -> Iterator[str]:
    """The latest figures, the headline metric first."""
    if own := run.own_headline:
        yield f"{own.name} {numbers.number(own.last)}" + (f" ({text})" if (text := best(run)) else "")
    if len(run.loss):
        yield f"loss {numbers.number(run.loss.last)} (from {numbers.number(float(run.loss.mean[0]))})"
    if len(run.eval_loss) and not (own and own.curve is run.eval_loss):
        yield f"eval {numbers.number(run.eval_loss.last)}"
    if rate := run.throughput:
        yield f"{numbers.short(rate.latest)} {rate.unit}"
    if run.mfu:
        yield mfu(run)


def logged_step(run: Snapshot) -> int | None:
    """None for a log without a step counter, whose readings dmon numbers itself."""
    return None if run.step_unit == "reading" else run.step


def progress(run: Snapshot) -> str:
    if run.step is None:
        return "no step yet"
    if run.step_unit == "reading":
        return words.counted(len(run.loss) or run.step, "reading")
    return f"{run.step_unit} {run.step:,}" + (f" / {run.total_steps:,}" if run.total_steps else "")


def best(run: Snapshot) -> str:
    """Of the headline. Empty where it is unknown which way is better."""
    if run.headline is None or run.headline.best is None:
        return ""
    at = "" if logged_step(run) is None else f" at {run.step_unit} {run.headline.best_step:,}"
    return f"best {numbers.number(run.headline.best)}{at}"


def short_name(metric: str, limit: int = MAX_NAME_CHARS) -> str:
    """For a column's title. Names differ at their ends."""
    metric = plain(metric)
    return metric if len(metric) <= limit else f"…{metric[1 - limit :]}"


def job_size(run: Snapshot) -> str | None:
    hosts = {rank.host for rank in run.ranks if rank.host}
    world = run.world_size or (len(run.ranks) if len(run.ranks) > 1 else None)
    if world is None:
        return None
    all_known = len(run.ranks) == world and all(rank.host for rank in run.ranks)
    nodes = f" on {len(hosts):,} nodes" if len(hosts) > 1 and all_known else ""
    return words.counted(world, "rank") + nodes


def notices(run: Snapshot) -> list[str]:
    """What went wrong in reading the run's files."""
    damaged = [f"Skipped {words.counted(run.bad_lines, 'damaged line')}."] if run.bad_lines else []
    return [*run.notices, *damaged]


def _last_step(run: Snapshot) -> str:
    step = "The last reading" if logged_step(run) is None else f"{words.sentence(run.step_unit)} {run.step:,}"
    if run.step_age_s is None:
        # A replay has no time since the last write.
        return (
            f"{step} is logged, and the last output came {_ago(run.quiet_s)}."
            if run.quiet_s
            else f"{step} is logged."
        )
    return f"{step} came {_ago(run.step_age_s)}."


def _ago(seconds: float) -> str:
    return "just now" if seconds < JUST_NOW_S else f"{words.duration(seconds)} ago"


def coverage(run: Snapshot) -> str:
    seen, unseen = ([kind for kind, shows in run.can_show.items() if shows == each] for each in (True, False))
    but = f", but not {words.listed(unseen, 'or')}" if unseen else ""
    return f"This log can show {words.listed(seen, 'and')}{but}."


def _history(run: Snapshot) -> str:
    text = ""
    if run.attempts > 1:
        goodput = "" if run.goodput is None else f", goodput {numbers.percent(run.goodput)}"
        text += f" {run.attempts:,} attempts, {words.counted(run.steps_lost, 'step')} lost{goodput}."
    if run.alerts:
        count, last = words.counted(len(run.alerts), "earlier alert"), run.alerts[-1]
        text += f" {count}, the last at step {last.step:,}: {last.kind}."
        if lasting := [alert for alert in run.alerts if alert.lasting]:
            text += f" {lasting[-1].message}"
    return text


def mfu(run: Snapshot) -> str:
    """Empty where it is unknown."""
    if run.mfu is None:
        return ""
    share = run.mfu.share
    figure = f"{share:.0%}" if share >= 0.1 else f"{share:.1%}" if share >= 0.001 else "<0.1%"
    return f"{'est. ' * (run.mfu.source == 'estimate')}MFU {figure}"
