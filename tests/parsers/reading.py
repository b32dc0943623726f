"""Reads bytes with a parser and applies the events as the model does, giving plain values to compare."""

from dataclasses import dataclass, field
from itertools import pairwise

import msgspec

from parsers.detect import HEAD_BYTES, ReadOptions, choose_parser
from parsers.events import Damaged, Facts, Notice, RankSeen, Readings, Reparse, Resumed


@dataclass
class Log:
    # By rank and name, then by step.
    series: dict = field(default_factory=dict)
    times: dict = field(default_factory=dict)
    lines: dict = field(default_factory=dict)
    facts: dict = field(default_factory=dict)
    hosts: dict = field(default_factory=dict)
    notices: set = field(default_factory=set)
    attempts: int = 1
    damaged: int = 0

    def get(self, name="loss", rank=None):
        """One series as {step: value}; by default that of the lowest rank that has it."""
        ranks = self.ranks(name) if rank is None else [rank]
        return dict(sorted(self.series.get((ranks[0], name), {}).items())) if ranks else {}

    def ranks(self, name="loss"):
        return sorted(rank for rank, each in self.series if each == name and self.series[rank, each])

    def last(self, name):
        return next(reversed(self.get(name).values()), None)

    def comparable(self):
        """Everything, in a form in which NaN equals NaN."""
        tables = [
            sorted((key, sorted(values.items())) for key, values in table.items() if values)
            for table in (self.series, self.times, self.lines)
        ]
        return repr(
            [
                tables,
                sorted(
                    (key, sorted(each) if key == "in_percent" else each) for key, each in self.facts.items()
                ),
                sorted(self.hosts.items()),
                sorted(self.notices),
                self.attempts,
                self.damaged,
            ]
        )


def events_of(parser, chunks):
    for _ in range(100):
        events = []
        for chunk in [*chunks, None]:
            events += parser.finish() if chunk is None else parser.feed(chunk)
            if any(isinstance(event, Reparse) for event in events[-1:]):
                parser.rewind()
                break
        else:
            return events
    raise AssertionError("the parser asks for the file again and again")


def read(data, name="job.log", cuts=(), **options):
    data = data.encode() if isinstance(data, str) else data
    parser = choose_parser(name, data[:HEAD_BYTES], ReadOptions(**options))
    edges = [0, *sorted(cuts), len(data)]
    attempts, log = [[]], Log()
    for event in events_of(parser, [data[a:b] for a, b in pairwise(edges)]) if parser else []:
        if isinstance(event, Readings):
            attempts[-1].append(event)
        elif isinstance(event, Resumed):
            attempts.append([])
        elif isinstance(event, Facts):
            log.facts |= {
                key: value for key, value in msgspec.structs.asdict(event).items() if value is not None
            }
        elif isinstance(event, RankSeen):
            log.hosts[event.rank] = event.host
        elif isinstance(event, Notice):
            log.notices.add(event.text)
        elif isinstance(event, Damaged):
            log.damaged += event.count
    log.attempts = len(attempts)
    for attempt in filter(None, attempts):
        _replace_from(log, min(event.rows[:, 0].min() for event in attempt))
        for event in attempt:
            for step, time, line, *values in event.rows.tolist():
                for name, value in zip(event.names, values, strict=True):
                    for table, entry in ((log.series, value), (log.times, time), (log.lines, line)):
                        table.setdefault((event.rank or 0, name), {})[step] = entry
    return log


def _replace_from(log, first):
    for table in (log.series, log.times, log.lines):
        for key, values in table.items():
            table[key] = {step: value for step, value in values.items() if step < first}
