"""The top of the screen: the job's state and progress, the verdict, and any notices."""

import time

from dmon import words
from dmon.live import SlurmJob, Update
from dmon.snapshot import Snapshot
from tui.draw.lines import Line, justify, progress_bar, width_of, wrapped
from tui.text import numbers, summary
from tui.text.escapes import plain
from tui.text.styles import CURSOR, DIM, SEVERITY_SYMBOLS, STATE_STYLES

# The verdict may take this share of the screen's rows.
VERDICT_SHARE = 1 / 7
MIN_BAR_WIDTH, MAX_BAR_WIDTH = 6, 30


def header(
    update: Update, width: int, screen_height: int, label: str, offer: str = "", hint: str = ""
) -> list[Line]:
    """The hint follows any notices."""
    if (run := update.run) is None:
        return [[(" dmon", "bold")]]
    severity, text = summary.verdict_of(run)
    text += offer
    if update.loading is not None:
        severity = "information"
        text = f"Reading the log: {update.loading:.0%}. Only its end is shown until that is done."
    symbol, style = SEVERITY_SYMBOLS[severity]
    lines = wrapped(text, width - 4, style, max(int(screen_height * VERDICT_SHARE), 2))
    if run.diagnosis:
        lines = _unstyle_after(lines, len("".join(plain(run.diagnosis.message).split())))
    lines = [[(f" {' ' if y else symbol} ", style), *line] for y, line in enumerate(lines)]
    notices = [update.message] if update.message and update.loading is None else []
    job_line = _job_line(run, update, width, label)
    if (read := _all_read(update)) and (f"  {read}", DIM) not in job_line:
        notices.append(f"{words.sentence(read)}.")
    notices += [*_time_limit_warning(run, update.job), *summary.notices(run), *filter(None, [hint])]
    if notices and screen_height >= 16:
        lines += [[(" · ", "yellow"), *line] for line in wrapped(" ".join(notices), width - 4, "yellow", 1)]
    return [job_line, *lines]


def _all_read(update: Update) -> str | None:
    return None if update.all_read_at is None else f"all ranks read at step {update.all_read_at:,}"


def _unstyle_after(lines: list[Line], count: int) -> list[Line]:
    """Leaves a diagnosis's advice uncoloured. `count` does not include spaces, since wrapping drops some."""
    result = []
    for ((text, style),) in lines:
        places = [at for at, char in enumerate(text) if not char.isspace()]
        cut = len(text) if count >= len(places) else places[max(count, 0)]
        result.append([(text[:cut], style), (text[cut:], "")])
        count -= len(places)
    return result


def _job_line(run: Snapshot, update: Update, width: int, label: str) -> Line:
    state = "loading" if update.loading is not None else run.state
    badge = (f" {state.upper()} ", f"{STATE_STYLES.get(state, '')} bold {CURSOR}")
    steps: Line = [(f"  {summary.progress(run)} ", "bold")] if run.step is not None else []
    eta: Line = [] if run.eta_s is None else [(f"ETA {words.duration(run.eta_s)} ", "")]
    name = run.name[: max(width - width_of([badge, *steps, *eta]) - 3, 8)]
    left: Line = [(f" {name}{'…' * (name != run.name)} ", "bold"), badge]
    left += [(f"  {label}", "magenta")] if label else []
    has_bar = bool(run.total_steps and steps) and run.step_unit != "reading"
    room = width - width_of([*left, *steps, *eta])
    facts = (
        _all_read(update),
        update.job and _slurm_state(update.job),
        run.started and f"started {numbers.time_of_day(run.started)}",
        not update.job and run.job_id and f"job {run.job_id}",
        summary.job_size(run),
        run.attempts > 1 and f"attempt {run.attempts}",
    )
    for fact in facts:
        if isinstance(fact, str) and len(fact) + 2 <= room - has_bar * (MIN_BAR_WIDTH + 1):
            left.append((f"  {fact}", DIM))
            room -= len(fact) + 2
    if has_bar and room > MIN_BAR_WIDTH:
        bar = progress_bar((run.step or 0) / (run.total_steps or 1), min(room - 1, MAX_BAR_WIDTH), "cyan")
        steps += [*bar, (" ", "")]
    return justify(left, steps + eta, width)


def _slurm_state(job: SlurmJob) -> str:
    left = "" if job.deadline is None else f", {words.duration(max(job.deadline - time.time(), 0))} left"
    return f"job {job.id} {job.state.lower()}{left}"


def _time_limit_warning(run: Snapshot, job: SlurmJob | None) -> list[str]:
    if job is None or job.deadline is None or run.eta_s is None or time.time() + run.eta_s <= job.deadline:
        return []
    over = words.duration(time.time() + run.eta_s - job.deadline)
    return [f"The ETA is {over} past the job's time limit: make sure that it saves a checkpoint."]
