"""Finds the user's own line in a stack, and sums the samples of each for the log."""

import dis
import linecache
import re
from collections import defaultdict
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from harness import frames
from harness.observe.profile.masking import masked

# A record lists this many lines, and sums the others by phase.
LINES_A_RECORD = 16
MAX_SOURCES, MAX_TEXT_CHARS = 2000, 160
COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>")
# Calls that make the host wait for all the work that it has launched on the GPU.
SYNCHRONISING = re.compile(
    r"item|tolist|numpy|cpu|cuda|to|tensor|float|int|bool|nonzero|unique|\w*synchronize"
)


class Source(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    function: str
    in_worker: bool = False


class Sample(NamedTuple):
    """One look at the training thread."""

    source: Source | None
    seconds: float
    awaits_workers: bool = False
    # None on a CPU, and where the GPU could not be asked.
    gpu_is_busy: bool | None = None
    awaits_gpu: bool = False


class Place(NamedTuple):
    """Where a thread is: the user's innermost line, the functions that it is in, and the innermost line."""

    source: Source | None
    called: set[str]
    innermost: tuple[CodeType, int] | None


def place_of(frame: FrameType | None, top: str) -> Place:
    """The search for the user's line ends at a frame of the file `top`."""
    called, innermost = set[str](), (frame.f_code, frame.f_lineno) if frame else None
    while frame is not None and not (top and frame.f_code.co_filename.endswith(top)):
        code = frame.f_code
        # A comprehension is part of the function around it.
        if frames.is_script(code.co_filename) and code.co_name not in COMPREHENSIONS:
            return Place(Source(code.co_filename, frame.f_lineno or 0, code.co_name), called, innermost)
        called.add(code.co_name)
        frame = frame.f_back
    return Place(None, called, innermost)


@lru_cache(maxsize=4096)
def synchronises(code: CodeType, line: int) -> bool:
    spans = [range(start, end) for start, end, number in code.co_lines() if number == line]
    loads = (each for each in dis.get_instructions(code) if each.opcode in dis.hasname)
    return any(SYNCHRONISING.fullmatch(e.argval) and any(e.offset in span for span in spans) for e in loads)


class LineTable:
    """Numbers the lines, so that the log has each one's place and text only once."""

    def __init__(self) -> None:
        self._numbers: dict[Source, int] = {}

    def fields(self, samples: list[tuple[str, Sample]]) -> dict[str, Any]:
        """`lines` and `sources`, from samples with their phases. It reads the source files."""
        sums = _summed(samples)
        largest = set(sorted(sums, key=lambda key: -sums[key][0])[:LINES_A_RECORD])
        new = dict.fromkeys(s for s, phase in sums if s and (s, phase) in largest and s not in self._numbers)
        sources = [self._add(source) for source in new if len(self._numbers) < MAX_SOURCES]
        listed = (
            (phase, s if (s.source, phase) in largest else s._replace(source=None)) for phase, s in samples
        )
        lines = [
            [self._numbers.get(source) if source else None, phase, *(round(1000 * s) for s in seconds)]
            for (source, phase), seconds in _summed(list(listed)).items()
        ]
        return {"lines": [line if line[3] else line[:3] for line in lines], "sources": sources or None}

    def _add(self, source: Source) -> list[object]:
        self._numbers[source] = len(self._numbers)
        text = masked(linecache.getline(source.file, source.line).strip())[:MAX_TEXT_CHARS]
        return [self._numbers[source], source.file, source.line, source.function, text, source.in_worker]


def _summed(samples: list[tuple[str, Sample]]) -> dict[tuple[Source | None, str], list[float]]:
    """The seconds in all, those in which the GPU was busy, and those in which the host only waited for it."""
    sums: defaultdict[tuple[Source | None, str], list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for phase, sample in samples:
        for place, counts in enumerate((True, sample.gpu_is_busy, sample.awaits_gpu)):
            sums[sample.source, phase][place] += sample.seconds if counts else 0.0
    return sums
