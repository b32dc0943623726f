"""The `SummaryWriter` of torch and of tensorboardX."""

from typing import Any

from harness.observe.trackers.script_log import ScriptLog


def install(log: ScriptLog, module: Any) -> None:
    def add_scalar(_: Any, tag: str, scalar_value: object, *rest: Any, **named: Any) -> None:
        log.add_metrics("tensorboard", {tag: scalar_value})

    def add_scalars(_: Any, main_tag: str, tag_scalar_dict: Any, *rest: Any, **named: Any) -> None:
        log.add_metrics("tensorboard", {f"{main_tag}/{tag}": each for tag, each in tag_scalar_dict.items()})

    def add_hparams(_: Any, hparam_dict: object = None, *rest: Any, **named: Any) -> None:
        """Its metrics pass through `add_scalar`."""
        log.add_config(hparam_dict)

    for note in (add_scalar, add_scalars, add_hparams):
        log.before("tensorboard", module.SummaryWriter, note.__name__, note)
