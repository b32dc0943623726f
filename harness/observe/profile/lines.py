"""Finds the user's own line in a stack, and sums the samples of each for the log.

Uses the name of torch's private `_try_get_data`, in which a DataLoader waits for its workers.
"""

import dis
import linecache
import re
from collections import defaultdict
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from dmon.probes.synchronising import MAY_WAIT
from harness import frames

# A record lists this many lines, and sums the others by phase.
LINES_A_RECORD = 16
MAX_SOURCES, MAX_TEXT_CHARS = 2000, 160
COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>")
# The functions in which Hugging Face's libraries, Lightning, DeepSpeed and torch's sharded checkpoints save.
SAVING = {
    "_save_checkpoint",
    "save_checkpoint",
    "save_pretrained",
    "save_state",
    "save_file",
    "_save_state_dict",
}
# Bytecode also shows the built-in functions that read a tensor.
SYNCHRONISING = re.compile(rf"{MAY_WAIT}|tensor|float|int|bool|unique|\w*synchronize")


class Source(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    function: str
    in_worker: bool = False
    # The GIL came late, and only as this line called a function. So an operator before it had the time.
    is_before: bool = False


class Sample(NamedTuple):
    """One look at the training thread."""

    source: Source | None
    seconds: float
    awaits_workers: bool = False
    # None on a CPU, and where the GPU could not be asked.
    gpu_is_busy: bool | None = None
    awaits_gpu: bool = False
    in_torch_nn: bool = False
    saves: bool = False


class Place(NamedTuple):
    """Where a thread is: the user's innermost line, the functions that it is in, and the innermost line."""

    source: Source | None
    called: set[str]
    innermost: tuple[CodeType, int] | None


def place_of(stack: list[frames.Call], top: str, is_late: bool) -> Place:
    """The search for the user's line ends at a frame of the file `top`."""
    called, innermost = set[str](), stack[0][:2] if stack else None
    is_late = is_late and bool(stack) and _is_just_entered(stack[0])
    for code, line, _ in stack:
        if top and code.co_filename.endswith(top):
            break
        # A comprehension is part of the function around it.
        if frames.is_script(code.co_filename) and code.co_name not in COMPREHENSIONS:
            source = Source(code.co_filename, line or 0, code.co_name, False, is_late and len(called) <= 1)
            return Place(source, called, innermost)
        called.add(code.co_name)
    return Place(None, called, innermost)


def sample_of(place: Place, seconds: float, gpu_is_busy: bool | None) -> Sample:
    awaits_gpu = bool(gpu_is_busy and place.innermost and _synchronises(*place.innermost))
    in_torch_nn = place.innermost is not None and "/torch/nn/" in place.innermost[0].co_filename
    awaits_workers, saves = "_try_get_data" in place.called, not SAVING.isdisjoint(place.called)
    return Sample(place.source, seconds, awaits_workers, gpu_is_busy, awaits_gpu, in_torch_nn, saves)


def _is_just_entered(call: frames.Call) -> bool:
    code, _, instruction = call
    return instruction < 0 or dis.opname[code.co_code[instruction]] == "RESUME"


@lru_cache(maxsize=4096)
def _synchronises(code: CodeType, line: int) -> bool:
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
        from harness.jsonl.secrets import masked_source

        self._numbers[source] = len(self._numbers)
        text = masked_source(linecache.getline(source.file, source.line).strip())[:MAX_TEXT_CHARS]
        return [self._numbers[source], source.file, source.line, source.function, text, *source[3:]]


def _summed(samples: list[tuple[str, Sample]]) -> dict[tuple[Source | None, str], list[float]]:
    """The seconds in all, those in which the GPU was busy, and those in which the host only waited for it."""
    sums: defaultdict[tuple[Source | None, str], list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for phase, sample in samples:
        for place, counts in enumerate((True, sample.gpu_is_busy, sample.awaits_gpu)):
            sums[sample.source, phase][place] += sample.seconds if counts else 0.0
    return sums
