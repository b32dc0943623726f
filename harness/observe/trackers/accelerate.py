"""Accelerate's `log` and `init_trackers`, with or without a tracker behind them."""

from typing import Any

from harness.observe.trackers.script_log import ScriptLog


def install(log: ScriptLog, module: Any) -> None:
    # Accelerate drops what the other ranks give, so a script may well give them placeholders.
    def note_metrics(accelerator: Any, values: object = None, *_: Any, **__: Any) -> None:
        if accelerator.is_main_process:
            log.add_metrics("accelerate", values)

    def note_config(_: Any, project_name: str = "", config: object = None, *rest: Any, **named: Any) -> None:
        log.add_config(config)

    log.before("accelerate", module.Accelerator, "log", note_metrics, forwards=True)
    log.before("accelerate", module.Accelerator, "init_trackers", note_config)
