"""python -m tests.simgpu N COMMAND...: runs a command, and all that it starts, with N simulated GPUs."""

import os
import sys

from tests.simgpu import build

if len(sys.argv) < 3 or not sys.argv[1].isdigit():
    sys.exit(__doc__)
if reason := build.obstacle():
    sys.exit(f"GPUs cannot be simulated here: {reason}.")
os.execvpe(sys.argv[2], sys.argv[2:], os.environ | build.variables(int(sys.argv[1]), os.environ))
