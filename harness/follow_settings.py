"""What the processes under a followed command learn through their environment, and the marks they leave."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

# DeepSpeed hands the variables that begin with PYTHON on to other hosts.
SETTINGS_VARIABLE = "PYTHON_DMON_RUN"
PID_VARIABLE = "DMON_COMMAND_PID"
SITE = str(Path(__file__).with_name("follow") / "site")
# After `Settings.scratch`: the file by which the script's own ranks tell the harness of `--stop-on-nan`.
STOPPED_SUFFIX = ".stopped"
# A job that began on another host may be in that command's folder, which is among the latest of its kind.
LATEST_RUNS = 32
# dmon/discovery/commands.py reads the first and the last.
Stage = Literal["started", "trained", "failed", "stopped", "ended"]


def _nvml_module() -> str | None:
    spec = find_spec("pynvml")
    return spec.origin if spec else None


def _scratch() -> str:
    return str(Path(os.environ.get("TMPDIR") or "/tmp", f"dmon-{os.urandom(8).hex()}").absolute())


@dataclass(frozen=True)
class Settings:
    """The same in every process under one command."""

    log_dir: str
    # A run that the user has not named is called `stem-suffix`, or `stem-` and Slurm's job id.
    stem: str
    suffix: str
    # Tells this command from others. Commands that are the tasks of one srun or mpirun share it.
    command_id: str
    name: str | None = None
    stop_on_nan: bool = False
    # Another task of the same srun or mpirun prints what there is to say.
    is_quiet: bool = False
    # Under `python -m harness`: the run that the script's own ranks take over, and where it stands.
    harness_run: str | None = None
    attempt: int = 0
    last_step: int = 0
    began: float = field(default_factory=time.time)
    # The monitor's copy of NVML's bindings, since the job's Python may have none.
    pynvml: str | None = field(default_factory=_nvml_module)
    # The stem of the files that this command's processes share on one host.
    scratch: str = field(default_factory=_scratch)

    @classmethod
    def read(cls) -> "Settings":
        return cls(**json.loads(os.environ[SETTINGS_VARIABLE]))

    def added_to(self, env: Mapping[str, str]) -> dict[str, str]:
        others = [entry for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry != SITE]
        path = os.pathsep.join([SITE] if others == [""] else [SITE, *others])
        return {**env, "PYTHONPATH": path, SETTINGS_VARIABLE: json.dumps(asdict(self))}

    def mark(self, run_dir: Path, stage: Stage) -> None:
        """Note in a run's folder how far this command has come there."""
        with suppress(OSError):
            (run_dir / f".{stage}-{self.command_id}").touch()

    def marked_runs(self, stage: Stage) -> list[Path]:
        """Oldest first."""
        with suppress(OSError):
            folders = [Path(self.log_dir, self.name)] if self.name else self._runs_of_stem()
            return [folder for folder in folders if (folder / f".{stage}-{self.command_id}").exists()]
        return []

    def claim_the_line(self) -> bool:
        """A command gets one line of dmon's at most. True for the first process to ask."""
        with suppress(OSError):
            if not self.is_quiet:
                Path(f"{self.scratch}.said").touch(0o600, exist_ok=False)
                return True
        return False

    def said(self) -> str | None:
        with suppress(OSError):
            return Path(f"{self.scratch}.said").read_text()
        return None

    def say(self, message: str) -> None:
        if self.claim_the_line():
            with suppress(OSError):
                Path(f"{self.scratch}.said").write_text(message)
                os.write(2, f"dmon: {message}\n".encode(errors="backslashreplace"))

    def _runs_of_stem(self) -> list[Path]:
        runs = [path for path in Path(self.log_dir).iterdir() if path.name.startswith(f"{self.stem}-")]
        runs.sort(key=lambda path: [part.zfill(12) for part in path.name.split("-")])
        own = f"{self.stem}-{self.suffix}"
        return [path for path in runs[:-LATEST_RUNS] if path.name.startswith(own)] + runs[-LATEST_RUNS:]


def step_aside() -> list[str]:
    """For `dmon run python -m harness …`, where the harness writes the log. Gives the flags to take over."""
    if SETTINGS_VARIABLE in os.environ:
        settings = Settings.read()
        del os.environ[SETTINGS_VARIABLE]
        settings.claim_the_line()
        os.environ.update({"DMON_LOG_DIR": settings.log_dir, "DMON_RUN": settings.name or ""})
        return ["--stop-on-nan"] * settings.stop_on_nan
    return []
