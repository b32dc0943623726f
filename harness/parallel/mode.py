"""How much of data parallelism is the harness's job, and how much the script does itself."""

from collections.abc import Callable
from enum import Enum, auto

from harness.errors import Refusal, notify
from harness.observe.hooks import Plugin
from harness.rank_config import RankConfig


class Level(Enum):
    """A rank only ever moves down this list."""

    # The harness shards the data, seeds the ranks, writes files once, and averages the gradients.
    FULL = auto()
    # As above, but the script's DDP or FSDP averages the gradients, or rank 0 is the last rank left.
    NO_AVERAGING = auto()
    # There is one rank, or the script has opened a process group of its own.
    OBSERVE = auto()


class Mode:
    """The current level, which every patch consults, since a script may show late that it is distributed."""

    def __init__(self, config: RankConfig, plugins: list[Plugin]) -> None:
        self._config, self._plugins = config, plugins
        self._level = Level.FULL if config.rank.world_size > 1 else Level.OBSERVE
        # These undo what was prepared for data parallelism.
        self.on_switch_to_observe: list[Callable[[], None]] = []

    @property
    def is_active(self) -> bool:
        return self._level is not Level.OBSERVE

    @property
    def averages(self) -> bool:
        return self._level is Level.FULL

    def plug_in(self, plugin: Plugin) -> None:
        self._plugins.append(plugin)
        self.on_switch_to_observe.append(lambda: self._plugins.remove(plugin))

    def stop_averaging(self) -> None:
        if self.averages:
            self._level = Level.NO_AVERAGING

    def switch_to_observe(self) -> None:
        if self.is_active:
            if self._config.split_batch or self._config.shard:
                raise Refusal(
                    f"{'--split-batch' if self._config.split_batch else '--shard'} cannot apply, since the "
                    "script opens its own process group and shards its own data. Leave that option out."
                )
            self._level = Level.OBSERVE
            for undo in self.on_switch_to_observe:
                undo()
            notify("the script opens its own process group, so it is only observed.")
