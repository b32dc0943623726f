"""The Trainer of transformers, through the handler that calls its callbacks. Subclasses pass there too."""

from typing import Any

from harness.observe.trackers.script_log import ScriptLog


def install(log: ScriptLog, module: Any) -> None:
    def on_train_begin(_: Any, args: Any, state: Any, *rest: Any, **named: Any) -> None:
        # Most of these are defaults, which must not replace the script's own argument of the same name.
        log.add_config(args, replaces=False)
        # Older releases fill in the output folder.
        log.label.set(None if args.run_name == args.output_dir else args.run_name)
        log.resume_at(state.global_step)

    def on_step_end(_: Any, args: Any, state: Any, *rest: Any, **named: Any) -> None:
        log.set_steps_left(state.max_steps - state.global_step)

    def on_log(_: Any, args: Any, state: Any, control: Any, logs: object, **named: Any) -> None:
        log.add_metrics("trainer", logs)

    log.before("trainer", module.CallbackHandler, "on_train_begin", on_train_begin, forwards=True)
    log.before("trainer", module.CallbackHandler, "on_step_end", on_step_end)
    log.before("trainer", module.CallbackHandler, "on_log", on_log, forwards=True)
