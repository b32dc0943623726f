"""How much of data parallelism is the harness's job, and how much the script does itself."""

from collections.abc import Callable
from enum import Enum, auto

from harness.errors import notify
from harness.observe.hooks import Plugin


class Level(Enum):
    """A rank only ever moves down this list."""

    # The harness shards the data, seeds the ranks, writes files once, and averages the gradients.
    FULL = auto()
    # As above, but the script's DDP or FSDP averages the gradients.
    NO_AVERAGING = auto()
    # There is one rank, or the script has opened a process group of its own.
    OBSERVE = auto()


class Mode:
    """The current level, which every patch consults, since a script may show late that it is distributed."""

    def __init__(self, world_size: int, plugins: list[Plugin]) -> None:
        self._plugins = plugins
        self._level = Level.FULL if world_size > 1 else Level.OBSERVE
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
            self._level = Level.OBSERVE
            for undo in self.on_switch_to_observe:
                undo()
            notify("the script opens its own process group, so it is only observed.")
