"""A real Slurm cluster of two nodes on this machine, as the pytest fixture `slurm`.

It lives in a network namespace with only loopback, so nothing outside reaches it or its jobs, and each
node has a host name of its own. The nodes share this machine's files and process ids.

    from tests.slurm import slurm

    def test_something(slurm, tmp_path):
        job_id = slurm.submit(tmp_path, "srun hostname", "--nodes=2")
        assert slurm.wait(job_id) == "COMPLETED"

`slurm.enter` is a command prefix that runs any program on the login node, with Slurm's clients at hand.
The fixture `slurm_with_accounting` also has slurmdbd and MariaDB, so that `sacct` answers. To use one by
hand, run `python -m tests.slurm`: it prints the prefix, and stops the cluster at Ctrl-C or SIGTERM.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.harness.jobs import TIMEOUT_S, environment, wait_until

LOGIN = "login"
ADDRESSES = {LOGIN: "127.0.1.1", "node01": "127.0.1.2", "node02": "127.0.1.3"}
NODES = [name for name in ADDRESSES if name != LOGIN]
SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
PROGRAMS = ["slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter"]
ACCOUNTING_PROGRAMS = ["slurmdbd", "sacct", "mariadbd", "mariadb-install-db"]
ACTIVE = {"PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "REQUEUED"}


class Cluster:
    def __init__(self, folder, cleanup, accounting=False):
        self._folder, self._cleanup, self._accounting = folder, cleanup, accounting
        self.daemons = {}
        self._write_files()
        # Slurm looks up no IPv4 name while 127.0.0.1 is the only address.
        network = f"ip link set lo up && ip address add {ADDRESSES[LOGIN]}/8 dev lo"
        setup = f"{network} && mount --bind {folder}/hosts /etc/hosts && touch {folder}/up"
        holder = self._spawn(
            "namespace", ["unshare", "--net", "--mount", *_as_host(LOGIN, setup), "sleep", "1d"]
        )
        wait_until(lambda: (folder / "up").exists() or holder.poll() is not None)
        assert holder.poll() is None, (folder / "namespace.log").read_text()
        self._join = ["nsenter", f"--target={holder.pid}", "--net", "--mount", "--uts", "--wd=."]
        self.enter = [*self._join, "env", f"SLURM_CONF={folder}/slurm.conf"]

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self._spawn("munged", [*self.enter, "munged", "-F", "-f", f"--socket={folder}/munge.socket", *files])
        wait_until((folder / "munge.socket").exists)
        if accounting:
            self._start_accounting()
        self._spawn("slurmctld", [*self.enter, "slurmctld", "-D", "-i"])
        for node in NODES:
            self._spawn(node, [*self.enter, "unshare", *_as_host(node), "slurmd", "-D", "-N", node])
        wait_until(lambda: self.run("sinfo", "-hN", "-o%T", check=False).split() == ["idle"] * len(NODES))
        cleanup.callback(self._drain)

    def run(self, *command, cwd=None, check=True, env=None):
        """Run a command on the login node, and give its output."""
        done = subprocess.run(
            [*self.enter, *map(str, command)],
            cwd=cwd,
            env=environment(PATH=f"{Path(sys.executable).parent}:{SEARCH_PATH}", **(env or {})),
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def submit(self, folder, commands, *options, env=None):
        """Submit shell commands as a batch job that works in `folder`, and give its id."""
        return self.run("sbatch", "--parsable", *options, "--wrap", commands, cwd=folder, env=env).strip()

    def state(self, job_id):
        return self.run("squeue", "-h", "-tall", f"-j{job_id}", "-o%T").strip()

    def wait(self, job_id):
        """The state in which the job ends."""
        return wait_until(lambda: (state := self.state(job_id)) not in ACTIVE and state)

    def _start_accounting(self):
        """The namespace is this cluster's own, so the daemons' usual ports are free."""
        folder = self._folder
        database = ["--no-defaults", f"--datadir={folder}/database", "--user=root"]
        database += ["--innodb-log-file-size=8M", "--innodb-flush-log-at-trx-commit=0"]
        self.run("mariadb-install-db", *database, "--skip-test-db")
        server = [f"--socket={folder}/mariadb.socket", "--bind-address=127.0.0.1", "--skip-grant-tables"]
        self._spawn("mariadbd", [*self.enter, "mariadbd", *database, *server])
        wait_until((folder / "mariadb.socket").exists)
        settings = {
            "AuthInfo": f"socket={folder}/munge.socket",
            "DbdHost": LOGIN,
            "SlurmUser": "root",
            "PidFile": folder / "slurmdbd.pid",
            "StorageType": "accounting_storage/mysql",
            "StorageHost": "127.0.0.1",
            "StorageUser": "root",
        }
        (folder / "slurmdbd.conf").write_text(
            "".join(f"{name}={value}\n" for name, value in settings.items())
        )
        (folder / "slurmdbd.conf").chmod(0o600)
        self._spawn("slurmdbd", [*self.enter, "slurmdbd", "-D"])
        wait_until(lambda: "Cluster" in self.run("sacctmgr", "list", "cluster", check=False))

    def _drain(self):
        self.run("scancel", "--partition=main", check=False)
        wait_until(lambda: not self.run("squeue", "-h", check=False))

    def _spawn(self, name, command):
        with (self._folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(
                command, env=environment(PATH=SEARCH_PATH), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._cleanup.callback(_end, process)
        self.daemons[name] = process
        return process

    def _write_files(self):
        folder = self._folder
        # The second form answers torch's reverse look-ups, which otherwise warn.
        hosts = [f"{address} {name}\n::ffff:{address} {name}-6\n" for name, address in ADDRESSES.items()]
        (folder / "hosts").write_text("127.0.0.1 localhost\n::ffff:127.0.0.1 localhost-6\n" + "".join(hosts))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": LOGIN,
            "SlurmUser": "root",
            "AuthInfo": f"socket={folder}/munge.socket",
            "StateSaveLocation": folder / "state",
            "SlurmctldPidFile": folder / "slurmctld.pid",
            "SlurmdSpoolDir": folder / "%n",
            "SlurmdPidFile": folder / "%n.pid",
            "SlurmdParameters": "config_overrides",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_Core",
            "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
            "GresTypes": "gpu",
            "MpiDefault": "none",
            "MailProg": "/bin/true",
            "ReturnToService": 2,
            "MessageTimeout": 60,
        }
        if self._accounting:
            settings |= {
                "AccountingStorageType": "accounting_storage/slurmdbd",
                "AccountingStorageHost": LOGIN,
                "AccountingStoragePass": folder / "munge.socket",
            }
        lines = [f"{name}={value}" for name, value in settings.items()]
        for number, node in enumerate(NODES):
            (folder / node).mkdir()
            lines.append(f"NodeName={node} Port={7001 + number} CPUs=16 RealMemory=4096 Gres=gpu:2")
        lines.append("PartitionName=main Nodes=ALL Default=YES State=UP")
        (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
        # Slurm hands out any device file as a GPU.
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")


def _as_host(name, setup="true"):
    """Arguments of `unshare` that run the command after them under another host name."""
    return ["--uts", "sh", "-c", f'hostname {name} && {setup} && exec "$@"', "sh"]


def _end(process):
    process.terminate()
    try:
        process.wait(30)
    except subprocess.TimeoutExpired:
        process.kill()


def need_namespaces():
    if not shutil.which("unshare") or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        pytest.skip("needs root, for a private network")
    if not shutil.which("ip", path=SEARCH_PATH):
        pytest.skip("iproute2 is not installed (scripts/install-systems)")


@contextmanager
def cluster(accounting=False):
    programs = PROGRAMS + ACCOUNTING_PROGRAMS * accounting
    if missing := [name for name in programs if not shutil.which(name, path=SEARCH_PATH)]:
        pytest.skip(f"Slurm is not installed: no {', '.join(missing)} (scripts/install-systems)")
    need_namespaces()
    with ExitStack() as cleanup:
        # Not under tmp_path: a socket's path has about a hundred characters at most.
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="slurm-"))
        yield Cluster(Path(folder), cleanup, accounting)


@pytest.fixture(scope="module")
def slurm():
    with cluster() as started:
        yield started


@pytest.fixture(scope="module")
def slurm_with_accounting():
    with cluster(accounting=True) as started:
        yield started


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), cluster(accounting=True) as by_hand:
        print(shlex.join(by_hand.enter), flush=True)
        signal.pause()
