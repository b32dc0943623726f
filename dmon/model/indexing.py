"""Sorts what a job's files hold into attempts, and merges what they say of the job."""

import math
from bisect import bisect
from collections.abc import Iterator

from dmon.model.attempt import Attempt
from dmon.model.reading.parsed_log import ParsedLog
from parsers import names
from parsers.events import STEP, Exit, Facts, stated


def attempts_in(
    parsed_logs: list[ParsedLog], purges: dict[int, float], known: list[Attempt]
) -> list[Attempt]:
    """With their processes and exits. `purges` has the step from which an attempt voids earlier readings."""
    procs = [proc for parsed in parsed_logs for proc in parsed.procs]
    numbers = {table.attempt for parsed in parsed_logs for table in parsed.tables.values()}
    numbers |= {number for parsed in parsed_logs for number in parsed.resumed_at}
    numbers |= {proc.attempt for proc in procs} | purges.keys()
    before = {attempt.number: attempt for attempt in known}
    by_number = {number: before.get(number) or Attempt(number) for number in sorted(numbers or {0})}
    attempts = list(by_number.values())
    purges = {
        number: step + 1 for parsed in parsed_logs for number, step in _checkpoints_loaded(parsed)
    } | purges
    for attempt in attempts:
        attempt.purge_step = purges.get(attempt.number, math.inf)
    for proc in procs:
        by_number[proc.attempt].procs[proc.rank] = proc
    for parsed in parsed_logs:
        for record in parsed.exits:
            # A script that starts its own ranks exits after them, and its launcher takes it for rank 0.
            exits, new = _attempt_of(record, attempts).exits, (record, parsed.path)
            exits[record.rank] = min(new, exits.get(record.rank, new), key=lambda each: each[0].time)
    return attempts


def _checkpoints_loaded(parsed: ParsedLog) -> Iterator[tuple[int, int]]:
    """Each later attempt of a text log with its checkpoint's step, where that fits its first loss."""
    if not parsed.resumed_at or parsed.facts.step_unit not in (None, "step"):
        return
    tables = (table for table in parsed.tables.values() if names.LOSS in table.names and len(table))
    steps = {table.attempt: table.data[STEP] for table in tables}
    saved = sorted((save.line, save.step) for save in parsed.printed_saves)
    for number, line in parsed.resumed_at.items():
        if number in steps and len(before := steps.get(number - 1, ())) > 1:
            first, stride = steps[number][0], before[-1] - before[-2]
            stated = parsed.resumed_from.get(number)
            # The last save may not have been completed.
            last_saves = saved[: bisect(saved, (line or 0, 0))][-2:]
            fitting = [step for _, step in last_saves if 0 < first - step <= stride]
            fitting += [stated] if stated and 0 <= first - stated <= 2 * stride else []
            yield from ((number, step) for step in fitting[-1:])


def _attempt_of(record: Exit, attempts: list[Attempt]) -> Attempt:
    """An exit without an attempt ends the last start before it: a launcher shares its ranks' clock."""
    if record.attempt is not None:
        return next((each for each in attempts if each.number >= record.attempt), Attempt(-1))
    for attempt in reversed(attempts):
        if (proc := attempt.procs.get(record.rank)) and proc.start.time <= record.time:
            return attempt
    return attempts[0]


def hosts_in(parsed_logs: list[ParsedLog]) -> dict[int, str | None]:
    hosts: dict[int, str | None] = {}
    for parsed in reversed(parsed_logs):
        hosts.update({rank: host or hosts.get(rank) for rank, host in parsed.hosts.items()})
    return hosts


def facts_in(parsed_logs: list[ParsedLog]) -> Facts:
    """Where files differ, the first counts. The first with readings decides the format."""
    facts = {name: value for parsed in reversed(parsed_logs) for name, value in stated(parsed.facts).items()}
    if first := next((each.facts for each in parsed_logs if each.tables and each.facts.format), None):
        facts.update(format=first.format, step_unit=first.step_unit)
    return Facts(**{**facts, **({"format": "harness"} if any(each.procs for each in parsed_logs) else {})})
