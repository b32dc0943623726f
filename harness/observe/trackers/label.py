"""The name that a script gives its run in a tool, which stands in for a folder's name that dmon made up."""

import os
import re
import sys
from pathlib import Path

from harness.follow_settings import SETTINGS_VARIABLE, Settings
from harness.jsonl.masking import mask
from harness.jsonl.secrets import scrub, secrets_in
from harness.observe.recorder import Recorder

MAX_CHARS = 100
# A sweep inside one process names a run for each trial.
MAX_CHANGES = 20


class Label:
    """The latest name counts."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._given: list[str] = []
        self._script = Path(sys.argv[0]).absolute()

    def set(self, name: object, replaces: bool = True) -> None:
        if not isinstance(name, str) or len(self._given) > (MAX_CHANGES if replaces else 0):
            return
        label = " ".join(scrub(mask([name])[0], secrets_in(sys.argv)).split())[:MAX_CHARS]
        if label and [label] != self._given[-1:]:
            self._given.append(label)
            # The folder is known only once the log is open.
            self._recorder.log.write("info", label=lambda: label if self._has_default_name() else None)

    def _has_default_name(self) -> bool:
        """The script's name with the time, a hash or Slurm's job, and perhaps a count."""
        jobs = [os.environ.get(name) for name in ("SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID")]
        endings = [r"\d{8}-\d{6}", "[0-9a-f]{6}", *(rf"{re.escape(job)}(_\d+)?" for job in jobs if job)]
        found = re.fullmatch(rf"(.+?)-({'|'.join(endings)})(-\d+)?", self._recorder.path.parent.name)
        module = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "")
        scripts = [self._script.stem.strip("-") or "python", self._script.resolve().stem]
        if SETTINGS_VARIABLE in os.environ:  # `dmon run` names it after the command, such as a shell script.
            scripts.append(Settings.read().stem)
        return bool(found and found[1] in (*scripts, module.removesuffix(".__main__")))
