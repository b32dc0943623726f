"""Runs of the example for `dmon demo`, recorded on simulated GPUs.

A small GPT really trained on four ranks, while taking the time and the memory of a large model. The GPUs, and
so all their readings, came from the simulator that the project's GPU tests use.
"""

from pathlib import Path
from pkgutil import extend_path

# Keeps a user's own folder of this name importable.
__path__ = extend_path(__path__, __name__)

FOLDER = Path(__file__).parent
# Shown wherever one of these runs is.
LABEL = "simulated GPUs"
SCENARIOS = {
    "healthy": "a small GPT learns, and finishes",
    "straggler": "one rank's data loader turns slow, and recovers",
    "slow": "plain Python after each step leaves the GPUs idle",
    "hang": "one rank gets stuck, and the others wait for it",
    "crash": "one rank leaks VRAM until its GPU runs out of memory",
    "oom": "one rank meets an unusually long batch, and runs out of GPU memory",
    "nan": "a blank sample makes one layer divide by zero, and --stop-on-nan finds both",
    "restart": "one rank is killed, and the job resumes from its checkpoint",
}
