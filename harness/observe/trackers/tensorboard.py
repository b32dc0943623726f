"""The `SummaryWriter` of torch and of tensorboardX."""

import re
from pathlib import Path
from typing import Any

from harness.observe.trackers.readings import MAX_NAMES
from harness.observe.trackers.script_log import ScriptLog

EVALUATION = re.compile(r"val(id(ation)?)?|eval(uation)?|test|dev", re.IGNORECASE)


def install(log: ScriptLog, module: Any) -> None:
    owners: dict[str, str] = {}

    def name_of(writer: Any, tag: str) -> str:
        """A writer for each split takes the same tags, and only its folder tells them apart."""
        folder = Path(str(getattr(writer, "log_dir", None) or getattr(writer, "logdir", ""))).name
        if EVALUATION.fullmatch(folder):
            return f"{folder}/{tag}"
        owner = owners.setdefault(tag, folder) if len(owners) < MAX_NAMES else folder
        return tag if owner == folder else f"{folder}/{tag}"

    def add_scalar(writer: Any, tag: str, scalar_value: object, *rest: Any, **named: Any) -> None:
        log.add_metrics("tensorboard", {name_of(writer, tag): scalar_value})

    def add_scalars(writer: Any, main_tag: str, tag_scalar_dict: Any, *rest: Any, **named: Any) -> None:
        values = {name_of(writer, f"{main_tag}/{tag}"): each for tag, each in tag_scalar_dict.items()}
        log.add_metrics("tensorboard", values)

    def add_hparams(_: Any, hparam_dict: object = None, *rest: Any, **named: Any) -> None:
        """Its metrics pass through `add_scalar`."""
        log.add_config(hparam_dict)

    for note in (add_scalar, add_scalars, add_hparams):
        log.before("tensorboard", module.SummaryWriter, note.__name__, note)
