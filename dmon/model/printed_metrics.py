"""Adds to a harness run what its script printed and the harness could not see, such as evaluation loss."""

from collections.abc import Iterator

import numpy as np

from dmon.model import eval_loss
from dmon.model.attempt import Attempt
from dmon.model.reading.log_file import LogFile
from dmon.model.reading.parsed_log import ParsedLog
from dmon.model.reading.rank_process import BEAT_STEP, BEAT_TIME, OUT_BYTES, RankProcess
from dmon.model.reading.table import Table
from parsers import names
from parsers.events import FIRST_VALUE, LINE, STEP, TIME, Floats

# A script that prints steps far past the harness's counts something else, such as micro-batches. Its
# output may also be a little ahead of the log, which is written once a second.
MAX_STEP_RATIO, MAX_STEPS_AHEAD = 1.5, 20

# A script that knows nothing of ranks prints its own rank's rate as if it were the job's.
_RATES = {
    names.TOKENS: {names.TOKENS_PER_S, names.TOKENS_PER_S_PER_DEVICE},
    names.SAMPLES: {names.SAMPLES_PER_S, names.SAMPLES_PER_S_PER_DEVICE},
}


def of_outputs(
    outputs: list[LogFile], attempts: list[Attempt], parsed_logs: list[ParsedLog]
) -> tuple[list[Table], int | None]:
    """The readings that the ranks have only printed, and the total of steps that they print."""
    progress = {attempt.number: attempt.progress for attempt in attempts}
    spans = {number: (float(c.step[0]), float(c.step[-1])) for number, c in progress.items() if len(c)}
    logged = {name for parsed in parsed_logs for name in parsed.metric_names}
    logged |= {names.EVAL_LOSS} if eval_loss.name_among(logged) else set()
    printed: list[Table] = []
    total = None
    for output in outputs if spans else ():
        rank = output.spec.rank or 0
        if procs := [attempt.procs[rank] for attempt in attempts if rank in attempt.procs]:
            printed += _printed_tables(output, procs, spans, logged)
            logged |= {name for table in printed for name in table.names}
            if counts_steps(output, max(last for _, last in spans.values())):
                total = output.parsed.facts.total_steps or total
    return printed, total


def rates_of_counts(logged: set[str]) -> set[str]:
    """The rates that dmon works out itself from these metrics."""
    return {rate for count, rates in _RATES.items() if count in logged for rate in rates}


def counts_steps(output: LogFile, last_step: float) -> bool:
    """Whether the printed counter is the harness's step."""
    tables = [table for table in output.parsed.tables.values() if len(table)]
    printed = max((table.data[STEP, -1] for table in tables), default=0)
    in_reach = printed <= last_step * MAX_STEP_RATIO + MAX_STEPS_AHEAD
    return output.parsed.facts.step_unit in (None, "step") and bool(in_reach)


def _printed_tables(
    output: LogFile, procs: list[RankProcess], spans: dict[int, tuple[float, float]], logged: set[str]
) -> Iterator[Table]:
    """The output's readings that were not logged, on the harness's steps.

    `procs` are the printing rank's, and `spans` has each attempt's first and last step.
    """
    unwanted = logged | rates_of_counts(logged)
    as_printed = counts_steps(output, max(last for _, last in spans.values()))
    positions = _output_positions(procs, spans)
    for table in output.parsed.tables.values():
        wanted = tuple(name for name in table.names if name not in unwanted)
        if not wanted or not len(table) or not len(output.line_ends):
            continue
        block = table.data[[*range(FIRST_VALUE), *(table.column_of[name] for name in wanted)]]
        lines = np.nan_to_num(block[LINE], nan=1).astype(np.intp) - 1
        ends = output.line_ends.data[0].take(lines, mode="clip")
        offsets, attempts, steps_before, steps, times = positions
        beat = offsets.searchsorted(ends)
        block[TIME] = times[beat]
        if not as_printed:
            block[STEP] = _spread(beat, steps_before[beat], steps[beat])
        for attempt in np.unique(attempts[beat]):
            placed = Table(table.path, int(attempt), procs[0].rank, wanted)
            placed.add(block[:, attempts[beat] == attempt].T)
            yield placed


def _output_positions(procs: list[RankProcess], spans: dict[int, tuple[float, float]]) -> Floats:
    """Columns of output length, attempt, the step before, the step and the time, at each heartbeat."""
    blocks = []
    for proc in procs:
        first, last = spans.get(proc.attempt, (1, 0))
        beats = proc.beats.data[:, np.isfinite(proc.beats.data[OUT_BYTES])]
        offsets, steps, times = beats[OUT_BYTES], beats[BEAT_STEP], beats[BEAT_TIME] + proc.clock_offset
        if proc is procs[-1]:
            # What follows the last heartbeat.
            ended = proc.ended if proc.end else max([proc.began, *times[-1:]])
            offsets, steps, times = np.column_stack([[offsets, steps, times], [np.inf, last, ended]])
        steps = np.maximum(steps, first - 1)
        before = np.append(first - 1, steps)[:-1]
        blocks.append(np.array([offsets, np.full(len(steps), proc.attempt), before, steps, times]))
    positions = np.concatenate(blocks, axis=1)
    positions[0] = np.maximum.accumulate(positions[0])
    return positions


def _spread(beat: np.ndarray, before: Floats, after: Floats) -> Floats:
    """Rows printed between the same two heartbeats share out the steps between them evenly."""
    _, first, group, size = np.unique(beat, return_index=True, return_inverse=True, return_counts=True)
    place = np.arange(len(beat)) - first[group] + 1
    steps: Floats = np.ceil(before + (after - before) * np.clip(place / size[group], 0, 1))
    return steps
