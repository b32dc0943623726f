"""A script's parsed arguments: those of argparse, HfArgumentParser, Hydra, click and Fire.

Uses the private `_args` of a spawned process, which holds what its parent passed to it, and Fire's
private `_MakeParseFn`.
"""

import dataclasses
import inspect
import multiprocessing
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from harness import frames
from harness.observe.recorder import Recorder
from harness.observe.trackers import script_log
from harness.observe.trackers.script_log import ScriptLog
from harness.patching import Function, around, probe

# These parse on their caller's behalf.
PARSERS = ("argparse", "transformers.hf_argparser", "configargparse", "jsonargparse", "simple_parsing", "tap")
# What a dataclass of settings is called.
DATACLASS_ENDINGS = ("Arguments", "Args", "Config", "Options", "Settings")


def install(log: ScriptLog, module: Any) -> None:
    if module.__name__.startswith("hydra"):
        log.before("arguments", module.HydraConfig, "set_config", lambda _, cfg: _note_hydra(log, cfg))
        return

    if module.__name__ == "click.core":
        around(module.Command, "parse_args")(partial(_parse_click, log))
        return
    if module.__name__ == "fire.core":
        around(module, "_MakeParseFn")(partial(_fire_parser, log))
        return

    # Its JSON and YAML files come through here, and not through argparse.
    @around(module.HfArgumentParser, "parse_dict")
    def parse_dict(original: Function, *args: Any, **kwargs: Any) -> Any:
        parsed = original(*args, **kwargs)
        for each in parsed:
            probe("arguments")(log.add_config)(each)
        return parsed


def note_parsed(recorder: Recorder, find_total: bool, parsed: tuple[Namespace, list[str]]) -> None:
    """A launcher's or a library's own parser is left out."""
    program = getattr(sys.modules["__main__"], "__package__", None) or ""
    for frame in frames.callers():
        module = f"{frame.f_globals.get('__name__')}."
        if not module.startswith(tuple(f"{parser}." for parser in PARSERS)):
            # With `-m`, the script may be an installed package.
            if frames.is_script(frame.f_code.co_filename) or module.startswith(f"{program.split('.')[0]}."):
                script_log.of(recorder, find_total).add_config(parsed[0])
            return


def note_earlier(recorder: Recorder, find_total: bool, held: list[Any]) -> None:
    """`held` is what the script's variables hold as the observer is installed."""
    log = script_log.of(recorder, find_total)
    for settings in filter(_is_settings, held):
        log.add_config(settings)
    if "--multiprocessing-fork" in sys.orig_argv:
        # A spawned process imports the script, and with it torch, before it has received its arguments.
        log.config.add_later(lambda: list(_among(getattr(multiprocessing.current_process(), "_args", ()))))


def _among(arguments: object) -> Iterator[object]:
    for each in arguments if isinstance(arguments, tuple) else ():
        yield from [each] if _is_settings(each) else _among(each)


def _is_settings(value: object) -> bool:
    kind = type(value)
    is_dataclass = dataclasses.is_dataclass(kind) and kind.__name__.endswith(DATACLASS_ENDINGS)
    return is_dataclass or issubclass(kind, Namespace) or kind.__name__ == "DictConfig"


def _parse_click(log: ScriptLog, original: Function, command: Any, ctx: Any, args: list[str]) -> Any:
    @probe("arguments")
    def note() -> None:
        """A launcher's or a tracker's own command is left out."""
        module = sys.modules.get(getattr(command.callback, "__module__", ""))
        if frames.is_script(getattr(module, "__file__", None) or "<none>"):
            log.add_config(ctx.params)

    rest = original(command, ctx, args)
    note()
    return rest


def _fire_parser(
    log: ScriptLog, original: Function, function: Function, *args: Any, **kwargs: Any
) -> Function:
    @probe("arguments")
    def note(given: list[Any], named: dict[str, Any]) -> None:
        with suppress(TypeError, ValueError):  # Fire is about to say what is wrong.
            log.add_config(dict(inspect.signature(function).bind(*given, **named).arguments))

    def parse(words: list[str]) -> Any:
        parsed = parser(words)
        note(*parsed[0])
        return parsed

    parser = original(function, *args, **kwargs)
    return parse


def _note_hydra(log: ScriptLog, config: Any) -> None:
    settings = sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)
    log.add_config({name: value for name, value in settings.items() if name != "hydra"})
