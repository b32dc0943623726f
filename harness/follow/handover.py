"""Under `python -m harness`, the ranks that a script starts itself take its run over when they train."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness.collectives import open_group
from harness.follow_settings import Settings
from harness.jsonl.last_record import last_field, last_step
from harness.observe.recorder import Recorder
from harness.rank_config import RankConfig


def take(settings: Settings) -> bool:
    """For a process that the script has started. False if the script has trained in its own process first."""
    if settings.harness_run is None:
        return False
    mark = Path(settings.scratch)
    # On several hosts, steps may be those of another host's ranks, which have been quicker to take over.
    first_log = Path(settings.harness_run, "rank0.jsonl")
    if last_step(first_log.parent) <= settings.last_step or last_field(first_log, "start", "supersedes", 0):
        mark.touch()
    return mark.exists()


class ScriptProcess:
    """The script's own process, which the launcher started as a rank, once the script has started others."""

    def __init__(self, recorder: Recorder, config: RankConfig) -> None:
        self._recorder, self._config = recorder, config
        self._sizes: dict[Path, int] = {}
        self._is_rank = False

    def before_training(self) -> None:
        own, group = self._recorder.rank, open_group()
        # As under Lightning, it may itself be the first of the ranks that it has started.
        has_peers = group is not None and group[0] == own.rank and group[1] > own.world_size
        if has_peers or self._recorder.log.is_paused:
            self._is_rank, self._recorder.log.is_paused = True, False
            if group and has_peers:
                self._recorder.rank = replace(own, world_size=group[1])
            self._recorder.progress.step = max(
                self._recorder.progress.step, last_step(self._recorder.path.parent)
            )
            fields = {
                "attempt": self._config.attempt,
                "total_steps": self._config.total_steps,
                "supersedes": True,
            }
            self._recorder.log.write_now("start", **self._recorder.start_fields(), **fields)

    def tick(self) -> bool:
        """Whether the ranks have made progress. The launcher's --hang-timeout hears only this process."""
        group = open_group()
        if self._is_rank or self._recorder.progress.steps_this_attempt or (group and group[1] > 1):
            return False
        self._recorder.log.is_paused, before = True, self._sizes
        with suppress(OSError):
            self._sizes = {log: log.stat().st_size for log in self._recorder.path.parent.glob("rank*.jsonl")}
        grown = (log for log, size in self._sizes.items() if size != before.get(log))
        return any(last_field(log, "beat", "moving", 1) for log in grown)

    def before_end(self, status: str) -> None:
        """Its end is the run's only where it fails after its ranks have finished."""
        self.tick()
        if self._recorder.log.is_paused and status != "finished":
            self._recorder.log.is_paused = any(last_field(log, "end", "exit_code", 1) for log in self._sizes)
        Path(self._config.handover).unlink(missing_ok=True)
