"""Plugs the parts that change a script into the observer."""

from collections.abc import Callable

from harness.checkpoint.script_saves import AtomicSaves
from harness.context import RankContext
from harness.parallel.data_parallel import DataParallel


def install(context: RankContext) -> Callable[[bool], None]:
    parallel = DataParallel(context)
    saves = AtomicSaves(context, parallel.rank_zero, parallel.default_group.is_scripts)
    parallel.install()
    saves.install()

    def finish(succeeded: bool) -> None:
        saves.finish()
        parallel.finish(succeeded)

    return finish
