"""How launchers find the first one's store, with no port agreed and no disk shared.

The store listens on whatever port was free. The first launcher also listens on the first free one of a few
ports that are derived from the job's key, and sends whoever connects a hash of the key and the store's port.
The others only read, so another program on one of those ports is sent nothing.
"""

import errno
import hashlib
import socket
import threading
from contextlib import suppress

from harness.errors import Refusal
from harness.launch.environment import LauncherEnv
from harness.store import LOOPBACK

# Below Linux's ephemeral range and torchrun's 29400, and above most services.
PORT_RANGE = range(20_000, 29_000)
# With a hundred jobs on a node, all five are taken once in six billion times.
CANDIDATES = 5
CONNECT_TIMEOUT_S = 3.0


def candidates(env: LauncherEnv) -> list[int]:
    if env.port is not None:
        return [env.port]
    digests = (hashlib.sha256(f"{env.key} {number}".encode()).hexdigest() for number in range(CANDIDATES))
    return [PORT_RANGE[int(digest, 16) % len(PORT_RANGE)] for digest in digests]


def advertise_port(env: LauncherEnv, store_port: int) -> threading.Semaphore:
    """The result is released once for each caller that has been answered."""
    answers = threading.Semaphore(0)
    for port in candidates(env):
        try:
            listener = _listen(env, port)
        except OSError as error:
            reason = error
            continue
        line = _job_tag(env) + f"{store_port}\n".encode()
        arguments = listener, line, answers
        threading.Thread(target=_answer, args=arguments, name="harness-port", daemon=True).start()
        return answers
    raise Refusal(f"cannot listen on {env.host}:{port}: {reason.strerror}. Give another with --master-port.")


def find_port(env: LauncherEnv) -> int:
    """The store's port. If no candidate tells it, raises the first one's OSError."""
    errors = []
    for port in candidates(env):
        try:
            with socket.create_connection((env.host, port), CONNECT_TIMEOUT_S) as peer:
                line = peer.makefile("rb").readline(200)
            if line.startswith(_job_tag(env)) and line.endswith(b"\n"):
                return int(line.split()[-1])
            raise OSError(errno.EPROTO, "another program listens there, or a job of another size")
        except OSError as error:
            errors.append(error)
    raise errors[0]


def _listen(env: LauncherEnv, port: int) -> socket.socket:
    host = LOOPBACK if env.host == LOOPBACK else ""
    dual = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual else socket.AF_INET
    return socket.create_server((host, port), family=family, dualstack_ipv6=dual, backlog=socket.SOMAXCONN)


def _job_tag(env: LauncherEnv) -> bytes:
    return f"dmon-harness {hashlib.sha256(f'{env.key} {env.size}'.encode()).hexdigest()} ".encode()


def _answer(listener: socket.socket, line: bytes, answers: threading.Semaphore) -> None:
    while True:
        with suppress(OSError), listener.accept()[0] as caller:
            caller.sendall(line)
            answers.release()
