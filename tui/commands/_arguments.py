"""The arguments that several commands share, and the query for runs that they add up to."""

import argparse
import atexit
import contextlib
import math
import os
import shutil
import sys
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

from dmon.catalog import DEFAULT_PATH, Query, read_metric, read_options
from dmon.errors import InputError
from tui.progress import ProgressLine

# A live command starts without Slurm's answer after this long, and takes it when it comes.
FIRST_ANSWER_S = 2.0


def add_query(parser: argparse.ArgumentParser, several: bool = True) -> None:
    paths = f"a log, a folder of logs, or - for standard input (default: {DEFAULT_PATH})"
    job = "pick the run of this Slurm job; with no PATH, ask Slurm where it logs"
    parser.add_argument("paths", nargs="*" if several else "?", metavar="PATH", help=paths)
    parser.add_argument("--run", metavar="NAME", help="pick the run with this name")
    parser.add_argument("--job", metavar="ID", help=job)
    add_reading(parser)


def add_reading(parser: argparse.ArgumentParser) -> None:
    hang = "seconds without progress that count as a hang (default: from the step times, at least 60)"
    pattern = r"parse lines with this regex's named groups, such as 'it (?P<step>\d+) L=(?P<loss>\S+)'"
    parser.add_argument("--hang-after", metavar="S", type=positive, help=hang)
    parser.add_argument("--pattern", metavar="REGEX", action="append", default=[], help=pattern)
    text = "the headline metric, and which way is better (default: a reward or return, else the loss)"
    parser.add_argument("--metric", metavar="NAME[:max|:min]", help=text)


def add_pid(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pid", type=whole_number, help="look at this process and its descendants")


def require_pid_alone(options: argparse.Namespace) -> None:
    if options.pid is not None and (options.paths or options.job or options.run):
        raise InputError("--pid names the job by itself. Leave out PATH, --job and --run.")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON; docs/commands.md has the fields")


def add_lines(parser: argparse.ArgumentParser, default: int, meaning: str) -> None:
    text = f"{meaning} (default: {default})"
    parser.add_argument("-n", "--lines", metavar="N", type=whole_number, default=default, help=text)


def add_ascii(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ascii", action="store_true", help="draw with ASCII characters only")


def query_of(options: argparse.Namespace, live: bool = False) -> Query:
    """With `live`, standard input keeps being read in the background. Otherwise it is read to its end."""
    # A heterogeneous job is listed by its first part, whose number is the job's.
    job = options.job and options.job.removesuffix("+0")
    query = Query((), options.run, job, options.hang_after, progress=ProgressLine())
    if live or options.paths:
        query.slurm.job(query.job, FIRST_ANSWER_S)
    else:
        query.slurm.wait_for(query.job)
    if options.job and not options.paths:
        return _with_settings(query, options)
    given = [options.paths] if isinstance(options.paths, str) else options.paths or [DEFAULT_PATH]
    distinct = dict.fromkeys(given)
    paths = tuple(_spool_stdin(live, query.input_ended) if path == "-" else Path(path) for path in distinct)
    return _with_settings(replace(query, paths=paths), options)


def _with_settings(query: Query, options: argparse.Namespace) -> Query:
    paths = query.all_paths
    parsing, metric = read_options(paths, options.pattern), read_metric(paths, options.metric)
    return replace(query, options=parsing, metric=metric)


def positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def whole_number(text: str) -> int:
    """Accepts commas, since dmon prints steps with them."""
    if not (digits := text.replace(",", "")).isdecimal() or len(digits) > 15:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or above")
    return int(digits)


def _spool_stdin(live: bool, ended: threading.Event) -> Path:
    """Copies standard input to a temporary file, so that it can be scrolled and replayed like any log."""
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("`-` reads from a pipe, but there is none. Try `kubectl logs -f POD | dmon -`.")
    folder = tempfile.mkdtemp(prefix="dmon-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = Path(folder, "stdin")
    # A copy of the descriptor, since the screen takes descriptor 0 for the keys.
    source, spool = os.fdopen(os.dup(sys.stdin.fileno()), "rb", buffering=0), path.open("wb", buffering=0)

    def copy() -> None:
        with source, spool:
            shutil.copyfileobj(source, spool)
            if live:
                # A last line without a newline would count as incomplete, and never be read.
                spool.write(b"\n")
        ended.set()

    if live:
        threading.Thread(target=copy, name="stdin", daemon=True).start()
    else:
        copy()
    return path
