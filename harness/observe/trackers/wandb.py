"""Weights & Biases, in any of its modes.

Uses the private `Run._log`, since `wandb.log` may be bound already, and a config's `_update` and `_items`.
"""

import re
import sys
from typing import Any

from harness.observe.trackers.script_log import ScriptLog
from harness.patching import probe

# What the server calls a run that was given no name, such as `dandy-pond-12`.
SERVERS_NAME = re.compile(r"[a-z]+-[a-z]+-\d+")


def install(log: ScriptLog, wandb: Any) -> None:
    if not hasattr(wandb, "sdk"):
        return  # It is the folder of W&B's files, and the package is not installed.
    run_class, config_class = wandb.sdk.wandb_run.Run, wandb.sdk.wandb_config.Config

    def note_metrics(_: Any, data: object = None, *rest: Any, **named: Any) -> None:
        if isinstance(data, dict):  # A name such as `_step` or `_timestamp` is W&B's own.
            data = {name: value for name, value in data.items() if not str(name).startswith("_")}
        log.add_metrics("wandb", data)

    def note_name(run: Any) -> None:
        # A disabled run makes its name up.
        log.label.set(None if (name := run._settings.run_name) == f"dummy-{run._settings.run_id}" else name)

    def note_config(config: Any) -> None:
        log.add_config(config._items)

    def set_name(run: Any, name: str) -> None:
        name_property.fset(run, name)
        probe("wandb")(note_name)(run)

    log.before("wandb", run_class, "_log", note_metrics)
    if disabled := sys.modules.get("wandb.sdk.lib.noop_run"):
        log.before("wandb", disabled.NoopRun, "log", note_metrics)
    # The server has not answered by then, so a name is the script's.
    log.after("wandb", run_class, "__init__", note_name)
    name_property = run_class.name
    run_class.name = name_property.setter(set_name)
    for method in ("_update", "__setitem__", "__setattr__", "setdefaults", "update_locked", "merge_locked"):
        if hasattr(config_class, method):
            log.after("wandb", config_class, method, note_config)
    if (run := wandb.run) is not None:
        wandb.log = run.log
        note_config(run._config)
        if run._settings.mode != "online" or not SERVERS_NAME.fullmatch(run._settings.run_name or ""):
            note_name(run)
