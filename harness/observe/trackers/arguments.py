"""A script's parsed arguments: argparse's, HfArgumentParser's and Hydra's.

Uses the private `_args` of a spawned process, which holds what its parent passed to it.
"""

import dataclasses
import multiprocessing
import sys
from argparse import Namespace
from collections.abc import Iterator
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


def _note_hydra(log: ScriptLog, config: Any) -> None:
    settings = sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)
    log.add_config({name: value for name, value in settings.items() if name != "hydra"})
