"""The last line that a job printed, which is all that tells of one without training lines."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from dmon.follow import read_at
from dmon.output.lines import as_shown

TAIL_BYTES = 4096
# Slurm's report of a task's exit follows the task's own error, and says less.
_SLURMS_OWN = ("srun: ", "slurmstepd")
# A shell's error begins with the long path of the node's copy of the batch script.
_SCRIPT_COPY = re.compile(r"^/\S*/(?=slurm_script:)")


def last_line(outputs: Iterable[Path]) -> str | None:
    """Or the batch script's last error, which begins with `slurm_script:`."""
    lines: list[str] = []
    for path in outputs:
        with contextlib.suppress(OSError):
            tail = read_at(path, max(path.stat().st_size - TAIL_BYTES, 0), TAIL_BYTES)
            lines += filter(None, (as_shown(line).strip() for line in tail.split(b"\n")))
    own = [line for line in lines if not line.startswith(_SLURMS_OWN)]
    # The shell goes on after a command that it cannot run, so its error need not be the last line.
    own = [line for line in own if _SCRIPT_COPY.match(line)] or own
    return next((_SCRIPT_COPY.sub("", line) for line in reversed(own or lines)), None)
