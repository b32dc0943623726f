"""`dmon run`: becomes the command, so that its pid, terminal, signals and exit code are its own."""

import hashlib
import os
import re
import signal
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from harness import rank_env, run_names
from harness.follow import parents, watcher
from harness.follow_settings import PID_VARIABLE, Settings
from harness.launch import process_state

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
# Modules that only start the script.
_LAUNCHERS = ("torch.distributed.", "accelerate.", "deepspeed.", "composer.")


def run(command: list[str], log_dir: Path, name: str | None, stop_on_nan: bool = False) -> NoReturn:
    # Python and dmon have changed `os.environ` since this process began.
    env = process_state.variables(os.getpid())
    # `dmon run PYTHONPATH=. python …` must not replace the observer's entry.
    while command[1:] and (_ASSIGNMENT.match(command[0]) or (command[0] == "env" and command[1][:1] != "-")):
        variable, equals, value = command.pop(0).partition("=")
        env |= {variable: value} if equals else {}
    settings = replace(_settings(command, log_dir, name, env), stop_on_nan=stop_on_nan)
    if not settings.is_quiet:
        watcher.start(settings)
    # Python ignores these two, and a command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, settings.added_to(env) | {PID_VARIABLE: str(os.getpid())})
    except OSError:
        settings.claim_the_line()
        raise


def stem_of(command: list[str]) -> str:
    """The script or module that a launch line names, or else its program."""
    # A shell's -c takes a whole line as one word.
    words = [part for word in command for part in word.split()]
    for before, word in zip(["", *words], words, strict=False):
        if word.endswith((".py", ".sh", ".sbatch", ".slurm")) and "=" not in word:
            return Path(word).stem
        if before in ("-m", "--module") and re.fullmatch(r"[\w.]+", word) and not word.startswith(_LAUNCHERS):
            return word
    return Path(command[0]).name.lstrip(".") or "run"


def _settings(command: list[str], log_dir: Path, name: str | None, env: dict[str, str]) -> Settings:
    stem, suffix = stem_of(command), time.strftime(run_names.TIME_FORMAT)
    task = parents.rank_in(env)
    if task is None or task.world_size == 1:
        return Settings(str(log_dir), stem, suffix, os.urandom(6).hex(), name)
    # Each of a launcher's tasks runs `dmon run`, and all must come to the same id.
    names = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "PMIX_NAMESPACE")
    shared = [env.get(each) for each in names] + [rank_env.torchrun_agent(env)]
    digest = (
        hashlib.sha256(repr([stem, *shared]).encode()).hexdigest() if any(shared) else os.urandom(6).hex()
    )
    suffix = digest[:6] if any(shared) else suffix
    return Settings(str(log_dir), stem, suffix, digest[:12], name, is_quiet=task.rank > 0)
