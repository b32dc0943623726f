"""Plugs the parts that change a script into the observer."""

from collections.abc import Callable

from harness.context import RankContext
from harness.launch import torch_check


def install(context: RankContext, command: list[str]) -> Callable[[bool], None]:
    # The launcher of a one-rank job has not imported torch, and the parts cannot be imported without this.
    torch_check.require_distributed()
    from harness.checkpoint import syncs
    from harness.checkpoint.script_saves import AtomicSaves
    from harness.checkpoint.votes import votes_of
    from harness.parallel.data_parallel import DataParallel

    parallel = DataParallel(context, command)
    saves = AtomicSaves(context, parallel.default_group.is_scripts)
    # In this order, the rank that is to write a file is chosen before a temporary one is made.
    saves.install()
    syncs.install(context.recorder.progress)
    parallel.install()
    context.is_parallel = lambda: (
        context.config.rank.world_size > 1 and not parallel.default_group.is_scripts()
    )

    def finish(succeeded: bool) -> None:
        votes_of(context).leave(succeeded)
        saves.finish()
        parallel.finish(succeeded)

    return finish
