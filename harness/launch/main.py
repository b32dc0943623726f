"""Reads the command line, joins the job's other launchers, and turns their errors into messages."""

import os
import socket
import sys
import warnings
from dataclasses import replace

from harness import follow_settings
from harness.errors import Refusal, notify
from harness.launch import environment, option_checks, options, report_once, torch_check
from harness.launch.group import Interrupted, LauncherGroup, store_errors
from harness.launch.launcher import Launcher
from harness.launch.signal_queue import SignalQueue, name_of
from harness.rank_config import EXIT_REFUSED


def main() -> int:
    flags = follow_settings.step_aside()
    given = options.parse([*flags, *sys.argv[1:]])
    signals = SignalQueue()
    try:
        torch_check.require_version()
        # The ranks show torch's warnings. Here they would only add C++ stacks to the launcher's messages.
        warnings.filterwarnings("ignore", module="torch")
        is_set = "TORCH_CPP_LOG_LEVEL" in os.environ
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Read once, when torch is imported.
        env = environment.find(given, os.environ)
        option_checks.refuse_contradictions(given, env)
        if not env.is_lone:
            torch_check.require_distributed()
        if not is_set:
            del os.environ["TORCH_CPP_LOG_LEVEL"]
        return _launch(given, LauncherGroup(env, given.join_timeout, signals))
    except torch_check.UnsupportedTorch as unsupported:
        report_once.report(_place_in_job(given), str(unsupported))
        return EXIT_REFUSED
    except Refusal as refusal:
        notify(str(refusal))
        return EXIT_REFUSED


def _place_in_job(given: options.Options) -> environment.LauncherEnv:
    """Without counting GPUs, which takes torch."""
    try:
        return environment.find(replace(given, nproc=1), os.environ)
    except Refusal:
        return environment.LauncherEnv()


def _launch(given: options.Options, group: LauncherGroup) -> int:
    try:
        group.join()
        return Launcher(given, group).run()
    except Interrupted as interrupted:
        group.abort(f"the launcher on {socket.gethostname()} got {name_of(interrupted.number)}")
        return 128 + interrupted.number
    except store_errors() as error:
        raise Refusal(f"lost the first launcher, on {group.host}: {str(error).splitlines()[0]}") from None
    except Refusal as refusal:
        group.abort(str(refusal))
        raise
    finally:
        group.leave()
