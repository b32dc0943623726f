"""Records the runs of `dmon demo` again, from a checkout, on four GPUs.

    python -m sample_logs.record [SCENARIO ...]

They are real runs of examples/faults.py, with only this machine's paths and host name replaced.
CONTRIBUTING.md has the command that gives it simulated GPUs.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from sample_logs import FOLDER, SCENARIOS

ROOT = FOLDER.parent
# The time and the memory of a model of some billion weights. Beside that time, a busy host hardly shows.
_JOB = (
    "--nproc 4 examples/faults.py --device cuda --step-seconds 0.5 --vram-gib 64 --batch-size 8 --steps 300"
)
COMMANDS = {
    "healthy": _JOB,
    # Loading overlaps the GPU's work, so it must take longer than a step to delay one.
    "straggler": f"{_JOB} --fault slow-loader --rank 3 --at 140 --until 240 --seconds 0.8",
    "slow": f"{_JOB} --fault stray-python --rank -1 --at 100 --seconds 0.4",
    "hang": f"{_JOB} --fault sleep --rank 2 --at 130",
    "crash": f"{_JOB} --fault leak --rank 1 --at 20",
    "oom": f"{_JOB} --fault long-batch --rank 2 --at 46",
    "nan": f"--stop-on-nan {_JOB} --fault blank-sample --rank 2 --at 108",
    "restart": f"--max-restarts 1 {_JOB} --fault kill --at 130 --once once",
}
# The hang is recorded for this long after its last step, which is past the threshold of 60 s.
HANG_S = 76
# In the stack of a rank that is still importing torch. It is this machine's set-up, and no part of the job.
_START_UP_FRAME = re.compile(r'  File \\"[^"]*sitecustomize\.py\\", line \d+, in \w+\\n')


def record(name: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(ROOT / "examples", Path(scratch, "examples"))
        logs = Path(scratch, "logs", name)
        command = [sys.executable, "-m", "harness", "--name", name, *COMMANDS[name].split()]
        search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "PYTHONPATH": search_path}
        with subprocess.Popen(command, cwd=scratch, env=environment, stdout=subprocess.DEVNULL) as job:
            if name == "hang":
                while '"step":129' not in _text(logs / "rank0.jsonl") and job.poll() is None:
                    time.sleep(1)
                time.sleep(HANG_S)
            else:
                job.wait()
            if '"event":"gpu"' not in _text(logs / "rank0.jsonl"):
                job.terminate()
                sys.exit(f"The run {name} logged no GPU, so its recording stays as it was. It needs four.")
            _keep(logs, FOLDER / name, scratch)
            job.terminate()


def _keep(logs: Path, target: Path, scratch: str) -> None:
    host = socket.gethostname()
    neutral = {
        f"{scratch}/": "",
        sysconfig.get_path("purelib"): "/usr/lib/python3/site-packages",
        sysconfig.get_path("stdlib"): "/usr/lib/python3.11",
        f"{ROOT}/": "",
    }
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    for file in (*logs.glob("*.jsonl"), *logs.glob("*.out")):
        text = _text(file)
        for own, other in neutral.items():
            text = text.replace(own, other)
        text = _START_UP_FRAME.sub("", re.sub(rf"\b{re.escape(host)}\b", "node01", text))
        (target / file.name.replace(f"node-{host}", "node-node01")).write_text(text)


def _text(path: Path) -> str:
    return path.read_text() if path.exists() else ""


if __name__ == "__main__":
    for scenario in sys.argv[1:] or SCENARIOS:
        record(scenario)
