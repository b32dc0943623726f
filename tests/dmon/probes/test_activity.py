"""Each kind of work is done for real, in a process of its own, between two looks of a second thread."""

import subprocess
import sys
import textwrap

import pytest

SCRIPT = """
import os, socket, subprocess, sys, threading, types
from concurrent.futures import ThreadPoolExecutor
from dmon.probes import activity
activity.LOOK_EVERY_S = 0
sys.modules["torch"] = types.SimpleNamespace(__path__=["/env/site-packages/torch"])
server = socket.create_server(("127.0.0.1", 0))
client = socket.create_connection(server.getsockname())
peer, _ = server.accept()
def send(size):
    for _ in range(size // 1000):
        client.sendall(bytes(1000))
        peer.recv(1000, socket.MSG_WAITALL)
def on_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
probe, looking = activity.ActivityProbe(), ThreadPoolExecutor(1)
def look():
    return looking.submit(probe.is_at_work, False, True, [sys.argv[1]]).result()
look(), look()
{work}
found = look(), probe.latest, look()
print(*found, file=sys.stderr)
"""
CHILD = """
    spin = "import time\\nwhile time.process_time() < 1.6: pass\\nprint(flush=True)\\ninput()"
    child = subprocess.Popen([sys.executable, "-S", "-c", spin], stdin=-1, stdout=-1, stderr=-1)
    child.stdout.readline()
"""
SENDING_CHILD = """
    connect = f"import socket; s = socket.create_connection({server.getsockname()})"
    upload = f"{connect}; s.sendall(bytes(400_000)); input()"
    child = subprocess.Popen([sys.executable, "-S", "-c", upload], stdin=-1, stderr=-1)
    with server.accept()[0] as far_end:
        far_end.recv(400_000, socket.MSG_WAITALL)
        # In flight, the connection stays open and belongs to no process.
        socket.send_fds((pair := socket.socketpair())[0], [b"x"], [far_end.fileno()])
"""
IN_TORCH = "/env/site-packages/torch/utils/data/dataloader.py"


@pytest.mark.parametrize(
    ("work", "file", "kind"),
    [
        ("pass", "train.py", None),
        ("print('part 3 of 9', flush=True)", "/home/torch/train.py", "output"),
        ("on_thread(lambda: print('still alive', flush=True))", "train.py", None),
        ("on_thread(lambda: open('model.bin', 'wb').write(bytes(300_000)))", "train.py", "disk"),
        ("on_thread(lambda: send(300_000))", "train.py", "network"),
        ("on_thread(lambda: send(10_000))", "train.py", None),
        ("on_thread(lambda: [open('/proc/self/maps').read() for _ in range(200)])", "train.py", None),
        (SENDING_CHILD, "train.py", "network"),
        (CHILD, "train.py", "child"),
        (CHILD, IN_TORCH, None),
    ],
    ids=[
        "nothing",
        "output",
        "a thread's output",
        "disk",
        "network",
        "a trickle",
        "a monitor",
        "a child's upload",
        "child",
        "a loader's worker",
    ],
)
def test_which_work_counts_as_progress(tmp_path, work, file, kind):
    script = SCRIPT.format(work=textwrap.dedent(work))
    done = subprocess.run([sys.executable, "-c", script, file], cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr.split() == [str(kind is not None), str(kind), "False"]
