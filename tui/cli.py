"""The `dmon` command: runs a subcommand, and turns its errors into a message and an exit code."""

import argparse
import codecs
import contextlib
import gc
import importlib
import os
import sys
from pathlib import Path
from typing import NoReturn

from dmon.errors import InputError
from tui import process
from tui.text.escapes import plain, warn
from tui.text.stand_ins import stand_in

# Each is a module of tui.commands, imported only when it is used. Without a subcommand, `watch` runs.
COMMANDS = {
    "run": "run a launch command, and log each process that trains as a rank",
    "jobs": "list all your Slurm jobs with what their logs say, trouble first",
    "status": "print the state of each run, and exit",
    "replay": "play a run back on the screen",
    "demo": "replay a recorded run; needs neither torch nor a GPU",
    "compare": "print runs side by side, with speed-up and scaling efficiency",
    "report": "write a report on a run or a sweep, as Markdown or HTML",
    "tail": "print one rank's output, or all ranks' with shared lines folded",
    "export": "write every reading as CSV or JSON lines",
    "wait": "watch without a screen until the run ends or hangs",
    "stacks": "print where every rank of a running job stands, the odd one first",
    "profile": "print where a step's time goes: by phase, by source line and by rank",
    "stop": "stop the job that writes a run",
    "record": "log this node's GPU readings, for a job that runs without the harness",
    "formats": "show a file's format, and how its lines are parsed",
}
# In the first release these were paths, as they still are where one exists and the line was valid then.
_WERE_PATHS = ("run", "stacks", "profile", "jobs", "report")
# These pass on a log's own text, which must not lose characters to the locale.
_COPY_TEXT = ("tail", "export")
USAGE_ERROR = 2
INTERRUPTED = 130


class _ArgumentParser(argparse.ArgumentParser):
    """Reports wrong usage in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(USAGE_ERROR, f"dmon: {plain(message)}. See `{self.prog} --help`.\n")


def main(argv: list[str] | None = None) -> int:
    # dmon multiplies no matrices, and on a login node OpenBLAS would start a thread for each of many cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    process.replace_closed_streams()
    try:
        with process.exit_on_signals():
            return _run(sys.argv[1:] if argv is None else argv)
    except InputError as refusal:
        warn(str(refusal))
        return USAGE_ERROR
    except BrokenPipeError:
        return 0
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        warn(f"{where}{error.strerror or error}.")
        return USAGE_ERROR
    except KeyboardInterrupt:
        return INTERRUPTED
    finally:
        process.flush_or_discard_output()


def _opens_paths(arguments: list[str]) -> bool:
    if arguments[0] not in _WERE_PATHS or not Path(arguments[0]).exists():
        return False
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    importlib.import_module("tui.commands.watch").add_arguments(parser)
    with contextlib.suppress(argparse.ArgumentError):
        options, unknown = parser.parse_known_intermixed_args(arguments)
        # `dmon run ./train.sh` names two paths that exist, but a program is no log.
        paths = [Path(word) for word in options.paths if word != "-"]
        is_program = any(map(_is_program, paths[1:2]))
        return not unknown and all(map(Path.exists, paths)) and not (arguments[0] == "run" and is_program)
    return False


def _is_program(path: Path) -> bool:
    """On some file systems every file is executable."""
    if not (path.is_file() and os.access(path, os.X_OK)):
        return False
    with path.open("rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF"))


def _run(arguments: list[str]) -> int:
    name = arguments[0] if arguments and arguments[0] in COMMANDS and not _opens_paths(arguments) else None
    # Imports leave no garbage, so collecting during them only costs time.
    gc.disable()
    command = importlib.import_module(f"tui.commands.{name or 'watch'}")
    gc.enable()
    listing = "".join(f"\n  {each:9}{summary}" for each, summary in COMMANDS.items())
    parser = _ArgumentParser(
        prog=f"dmon {name}" if name else "dmon",
        description=command.__doc__,
        epilog=("" if name else f"commands (dmon COMMAND --help):{listing}\n\n")
        + f"examples:{command.EXAMPLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_arguments(parser)
    # Everything after the first word of a launch line belongs to that line.
    parse = parser.parse_args if name == "run" else parser.parse_intermixed_args
    options = parse(arguments[1:] if name else arguments)
    # Standard output's encoding is what both the printed reports and the screen follow.
    is_ascii = getattr(options, "ascii", False) or (name not in _COPY_TEXT and process.asks_for_c_locale())
    codecs.register_error("stand-in", stand_in)
    sys.stdout.reconfigure(encoding="ascii" if is_ascii else None, errors="stand-in")  # type: ignore[union-attr]
    code: int = command.run(options) or 0
    sys.stdout.flush()
    return code
