"""One run as `dmon status` prints it."""

from dmon import words
from dmon.snapshot import Evidence, RankView, Snapshot
from tui import figures, headline, tables
from tui.text import plain, plain_lines

# A larger job shows this many ranks, those that stand out first.
MAX_RANK_ROWS = 16
MAX_ALERTS = 10
MAX_EVIDENCE, MAX_EVIDENCE_LINES = 4, 24


def status_lines(run: Snapshot) -> list[str]:
    facts = [
        run.name,
        run.state.upper(),
        run.job_id and f"job {run.job_id}",
        headline.size_of_job(run),
        run.started and f"started {figures.time_of_day(run.started)}",
        headline.progress(run),
        run.eta_s is not None and f"ETA {words.duration(run.eta_s)}",
    ]
    lines = [
        plain("  ".join(fact for fact in facts if isinstance(fact, str))),
        plain(headline.headline(run)[1]),
    ]
    if readings := _readings(run):
        lines += ["", "  ".join(readings)]
    shown = standing_out_first(run)[:MAX_RANK_ROWS] if len(run.ranks) > MAX_RANK_ROWS else run.ranks
    if len(run.ranks) > 1 or run.ranks[0].vram_bytes or run.ranks[0].ram_bytes:
        lines += ["", *tables.as_lines(tables.RANK_COLUMNS, sorted(shown, key=lambda rank: rank.rank))]
    if len(shown) < len(run.ranks):
        lines.append(f"and {len(run.ranks) - len(shown):,} more ranks; --json has them all")
    if run.other_gpus:
        lines += ["", *tables.as_lines(tables.RANK_COLUMNS, list(map(RankView.of_gpu, run.other_gpus)))]
    if run.alerts:
        lines += [
            "",
            "Alerts:"
            if len(run.alerts) <= MAX_ALERTS
            else f"The last {MAX_ALERTS} of {len(run.alerts):,} alerts:",
        ]
    for alert in run.alerts[-MAX_ALERTS:]:
        passed = "" if alert.end_step is None else f" Passed at step {alert.end_step:,}."
        lines.append(plain(f"  {alert.kind}: {alert.message}{passed}"))
    for evidence in run.diagnosis.evidence[:MAX_EVIDENCE] if run.diagnosis else ():
        lines += ["", *evidence_lines(evidence, MAX_EVIDENCE_LINES)]
    if remarks := reading_remarks(run):
        lines += ["", *map(plain, remarks)]
    return lines


def standing_out_first(run: Snapshot) -> list[RankView]:
    blamed = {alert.rank for alert in run.open_alerts} | {run.diagnosis.rank if run.diagnosis else None}
    usual = (run.state, "waiting", "stopped")
    return sorted(run.ranks, key=lambda rank: (rank.rank not in blamed, rank.state in usual))


def evidence_lines(evidence: Evidence, most: int) -> list[str]:
    """A long traceback keeps its first line and its end, where the error is."""
    text = plain_lines(evidence.text)
    if len(text) > most:
        text[1 : 2 - most] = [f"... {len(text) - most + 1:,} lines left out"]
    where = evidence.file if evidence.line is None else f"{evidence.file}:{evidence.line}"
    return [plain(where), *(f"  {line}" for line in text)]


def reading_remarks(run: Snapshot) -> list[str]:
    damaged = [f"Skipped {words.counted(run.bad_lines, 'damaged line')}."] if run.bad_lines else []
    return [*run.notices, *damaged]


def _readings(run: Snapshot) -> list[str]:
    readings = []
    if len(run.loss):
        readings.append(
            f"loss {figures.number(run.loss.last)} (from {figures.number(float(run.loss.mean[0]))})"
        )
    if len(run.eval_loss):
        readings.append(f"eval {figures.number(run.eval_loss.last)}")
    if rate := run.throughput:
        readings.append(f"{figures.short(rate.latest)} {rate.unit}")
    return readings
