"""Records the runs of `dmon demo` again, from a checkout: python -m sample_logs.record [SCENARIO ...]

They are real runs of examples/ on CPU ranks. Only this machine's paths and host name are replaced.
"""

import os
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
# A sleep stands for a GPU's work, so that four ranks keep an even pace on two cores.
_FAULTS = "--nproc 4 examples/faults.py --step-seconds 0.1 --batch-size 4 --fault"
COMMANDS = {
    "healthy": "--nproc 2 examples/train_gpt.py --steps 600 --save gpt.pt",
    "straggler": f"--total-steps 440 {_FAULTS} slow-loader --rank 3 --at 200 --until 360 "
    "--seconds 0.06 --steps 440",
    "hang": f"{_FAULTS} sleep --rank 2 --at 150",
    "crash": f"{_FAULTS} exception --rank 1 --at 170",
    "restart": f"--max-restarts 1 {_FAULTS} kill --at 160 --steps 300 --once once",
}
# The hang is recorded for this long after its last step, which is past the threshold of 60 s.
HANG_S = 76


def record(name: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(ROOT / "examples", Path(scratch, "examples"))
        logs = Path(scratch, "logs", name)
        command = [sys.executable, "-m", "harness", "--name", name, *COMMANDS[name].split()]
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        with subprocess.Popen(command, cwd=scratch, env=environment, stdout=subprocess.DEVNULL) as job:
            if name == "hang":
                while '"step":149' not in _text(logs / "rank0.jsonl") and job.poll() is None:
                    time.sleep(1)
                time.sleep(HANG_S)
            else:
                job.wait()
            _keep(logs, FOLDER / name, scratch)
            job.terminate()


def _keep(logs: Path, target: Path, scratch: str) -> None:
    host = socket.gethostname()
    neutral = {
        f"{scratch}/": "",
        sysconfig.get_path("purelib"): "/usr/lib/python3/site-packages",
        sysconfig.get_path("stdlib"): "/usr/lib/python3.11",
        f"{ROOT}/": "",
        f'"host":"{host}"': '"host":"node01"',
    }
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    for file in (*logs.glob("*.jsonl"), *logs.glob("*.out")):
        text = _text(file)
        for own, other in neutral.items():
            text = text.replace(own, other)
        (target / file.name.replace(f"node-{host}", "node-node01")).write_text(text)


def _text(path: Path) -> str:
    return path.read_text() if path.exists() else ""


if __name__ == "__main__":
    for scenario in sys.argv[1:] or SCENARIOS:
        record(scenario)
