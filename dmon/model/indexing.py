"""Sorts what a job's files hold into attempts, and merges what they say of the job."""

import math

from dmon.model.attempt import Attempt
from dmon.model.reading.parsed_log import ParsedLog, stated
from parsers.events import Exit, Facts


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
