"""Stand-ins for Slurm's commands, for what the test cluster lacks: other releases, cgroups and faults."""

import json
import sys
import time

_PROGRAM = """
import json, os, re, sys
command, folder = os.path.basename(sys.argv[0]), os.path.dirname(sys.argv[0])
with open(f"{folder}/asked", "a") as file:
    print(command, file=file)
assert not any(name.startswith(("SQUEUE_", "SACCT_")) for name in os.environ)
options = dict(each.partition("=")[::2] for each in sys.argv[1:])
records = json.load(open(f"{folder}/{command}.json"))
if command == "squeue":
    fields = [each.split(":") for each in options["--Format"].split(",")]
else:
    fields = [(name, options["--delimiter"]) for name in options["--format"].split(",")]
    wanted = options.get("--jobs")
    records = [each for each in records if not wanted or re.match(rf"{wanted}(?!\\d)", each["JobID"])]
for record in records:
    print("".join(f"{record.get(name, '')}{end}" for name, end in fields))
"""


class StandIns:
    """Puts them in `folder`/bin. Their jobs work in `folder`/work, and began a minute ago."""

    def __init__(self, folder):
        self.bin, self.work = folder / "bin", folder / "work"
        self.bin.mkdir()
        self.work.mkdir()
        self._records = {"squeue": [], "sacct": []}
        for command in self._records:
            self._write(command, f"#!{sys.executable} -S\n{_PROGRAM}")
            (self.bin / f"{command}.json").write_text("[]")
        self.replace("srun", "echo slurm 22.05.8")
        self.replace("scontrol", "echo slurm_load_jobs error: Invalid job id specified >&2; exit 1")

    @property
    def asked(self):
        return sorted((self.bin / "asked").read_text().split())

    def replace(self, command, script):
        self._write(command, f"#!/bin/sh\n{script}\n")

    def queued(self, job_id, state="RUNNING", output=None, **fields):
        """A job that the controller knows."""
        now = int(time.time())
        record = {
            "JobArrayID": job_id,
            "JobID": job_id,
            "State": state,
            "Name": "train",
            "WorkDir": self.work,
        }
        record |= {"SubmitTime": now - 70, "StartTime": now - 60, "EndTime": now, "NodeList": "n1"}
        self._add("squeue", record | {"STDOUT": self.work / (output or f"slurm-{job_id}.out")} | fields)

    def accounted(self, job_id, state, **fields):
        """A job, or a step, in the accounting."""
        now = int(time.time())
        record = {
            "JobID": job_id,
            "JobIDRaw": job_id,
            "State": state,
            "JobName": "train",
            "WorkDir": self.work,
        }
        self._add(
            "sacct", record | {"Submit": now - 70, "Start": now - 60, "End": now, "NodeList": "n1"} | fields
        )

    def log(self, name, text):
        (path := self.work / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def _add(self, command, record):
        self._records[command].append({name: str(value) for name, value in record.items()})
        (self.bin / f"{command}.json").write_text(json.dumps(self._records[command]))

    def _write(self, command, text):
        (self.bin / command).write_text(text)
        (self.bin / command).chmod(0o755)
