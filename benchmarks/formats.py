"""How fast text logs of each kind are read, beside cutting the same bytes into lines and words."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import text_logs
from benchmarks.figures import at_least, at_most, note
from benchmarks.programs import DMON, run_to_end
from benchmarks.text_logs import Printer, text_log
from dmon.follow import CHUNK_BYTES
from parsers.detect import HEAD_BYTES, ReadOptions, choose_parser
from parsers.events import Readings, Reparse

TARGET_MB_S, SHARE_OF_BEST = 25, 0.33
LOG_BYTES, REPEATS = 5_000_000, 3
TASK_STEPS, PROSE_FILES = 20_000, 25

WITH_STEPS: dict[str, Printer] = {
    "Picotron": text_logs.picotron,
    "Megatron-LM": text_logs.megatron,
    "Composer": text_logs.composer,
    "a logger's lines": text_logs.logged,
    "JSON lines": text_logs.json_lines,
    "CSV": text_logs.csv,
    "CSV with 8 of 30 cells filled": text_logs.tasks_as_csv,
    "terse prints": text_logs.terse,
    "eight ranks' prefixed lines": text_logs.eight_ranks,
    "tqdm bars": text_logs.tqdm,
    "the Trainer's bar and dicts": text_logs.trainer,
    "prints amid NCCL's lines": text_logs.amid_nccl,
    "prints amid long samples": text_logs.long_samples,
    "prints amid wrapped samples": text_logs.short_samples,
    "JSON lines with samples": text_logs.json_samples,
    "prints amid tensors": text_logs.amid_tensors,
    "prints that end in a tensor": text_logs.with_tensors,
    "prints amid random pairs": text_logs.amid_pairs,
}
WITHOUT_STEPS: dict[str, Printer] = {
    "prose alone": text_logs.prose,
    "random pairs alone": text_logs.pairs_noise,
}


def measure(scratch: Path, scale: float) -> None:
    size = int(LOG_BYTES * scale)
    (log := scratch / "job.log").write_text(text_logs.terse(1))
    start_s = _status_seconds(log)
    note(f"dmon status on one line: {start_s:.2f} s, which is taken off its other times")
    speeds = {}
    for kind, printer in (WITH_STEPS | WITHOUT_STEPS).items():
        log.write_bytes(data := text_log(printer, size))
        assert kind in WITHOUT_STEPS or _count_losses(data) > len(data) / 2000, f"{kind} gave too few losses"
        parser_s, floor_s = (_cpu_seconds(partial(work, data)) for work in (_count_losses, _split))
        speeds[kind] = (megabytes := len(data) / 1e6) / parser_s
        at_least(kind, speeds[kind], TARGET_MB_S, " MB/s")
        status = f"dmon status {megabytes / (_status_seconds(log) - start_s):.1f} MB/s"
        width = len(data) // len(data.splitlines())
        note(f"  {width} bytes a line; {parser_s / floor_s:.1f}× the floor; {status}")
    at_least(
        "the slowest kind over the best", min(speeds.values()) / max(speeds.values()), SHARE_OF_BEST, "×"
    )
    _folder_of_prose(scratch / "prose", size, start_s)
    for form, tasks in (("JSON lines", text_logs.tasks_as_json), ("prints", text_logs.tasks_as_pairs)):
        seconds = []
        for count in (8, 30):
            log.write_text("".join(tasks(step, count) for step in range(1, int(TASK_STEPS * scale) + 1)))
            seconds.append(_status_seconds(log))
        at_most(f"dmon status on 8 of 30 metrics over all 30, as {form}", seconds[0] / seconds[1], 1, "×")


def _folder_of_prose(folder: Path, size: int, start_s: float) -> None:
    folder.mkdir()
    (folder / "job.log").write_text(text_logs.terse(1))
    prose, each = text_log(text_logs.prose, size), size // PROSE_FILES
    for number in range(PROSE_FILES):
        (folder / f"output{number}.log").write_bytes(prose[number * each : (number + 1) * each])
    speed = size / 1e6 / (_status_seconds(folder) - start_s)
    note(f"dmon status on a log beside {PROSE_FILES} files of prose: {speed:.1f} MB/s")


def _count_losses(data: bytes) -> int:
    parser = choose_parser("job.log", data[:HEAD_BYTES], ReadOptions())
    assert parser
    losses = start = 0
    while start < len(data):
        events = parser.feed(data[start : (start := start + CHUNK_BYTES)])
        losses += sum(
            len(each.rows) for each in events if isinstance(each, Readings) and "loss" in each.names
        )
        if Reparse in map(type, events):
            parser.rewind()
            losses = start = 0
    return losses


def _split(data: bytes) -> None:
    for line in data.splitlines():
        line.decode().split()


def _cpu_seconds(work: Callable[[], object]) -> float:
    timings = []
    for _ in range(REPEATS):
        start = time.process_time()
        work()
        timings.append(time.process_time() - start)
    return min(timings)


def _status_seconds(path: Path) -> float:
    """A file without training makes dmon exit with 2."""
    command = ("/bin/sh", "-c", '"$0" status "$1" || test $? = 2', DMON, path)
    return min(run_to_end(*command)[0].cpu_s for _ in range(2))
