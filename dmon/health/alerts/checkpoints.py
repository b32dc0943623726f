"""The alert on saves that fail."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath

from dmon.health.results import Alert
from dmon.model.attempt import Attempt
from dmon.model.run import Run
from parsers.events import Checkpoint, CheckpointFailed

Save = tuple[int, Checkpoint | CheckpointFailed]


def checkpoint_failed(run: Run, attempt: Attempt, from_step: float) -> Iterator[Alert]:
    """Each folder is judged alone, so that a save to another disk does not end the alert."""
    if not any(proc.failed_checkpoints for proc in attempt.procs.values()):
        return
    folders: defaultdict[PurePath, list[Save]] = defaultdict(list)
    for rank, proc in attempt.procs.items():
        records: list[Checkpoint | CheckpointFailed] = [*proc.failed_checkpoints, *proc.checkpoints]
        for record in records:
            folders[PurePath(record.path).parent].append((rank, record))
    for saves in folders.values():
        saves.sort(key=lambda save: (save[1].step, save[1].time + attempt.procs[save[0]].clock_offset))
        yield from _in_folder(run, saves)


def _in_folder(run: Run, saves: list[Save]) -> Iterator[Alert]:
    # The ranks that have not saved since they failed to, and all failures since the alert began.
    failing: set[int] = set()
    failures: list[tuple[int, CheckpointFailed]] = []
    for rank, record in saves:
        if isinstance(record, CheckpointFailed):
            failing.add(rank)
            failures.append((rank, record))
        elif rank in failing:
            # When rank 0 fails to write a file for all, the others try it too. Only rank 0 then succeeds.
            failing = set() if rank == 0 else failing - {rank}
            if not failing:
                yield _alert(run, failures, record.step)
                failures = []
    if failures:
        yield _alert(run, failures, None)


def _alert(run: Run, failures: list[tuple[int, CheckpointFailed]], end_step: int | None) -> Alert:
    rank, first = failures[0]
    # Rank 0 saves for the whole job, so its failure points to no one rank.
    is_alone = rank > 0 and all(other == rank for other, each in failures if each.step == first.step)
    where = f" on {run.describe_rank(rank)}" if is_alone else ""
    reason = (first.error or "the log gives no reason").removesuffix(".")
    message = f"The checkpoint of step {first.step:,} was not saved{where}: {reason} ({first.path})."
    return Alert("checkpoint_failed", rank if is_alone else None, first.step, first.step, end_step, message)
