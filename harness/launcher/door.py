"""How launchers find the first one's store, with no port agreed and no disk shared.

The store listens on whatever port was free. The first launcher also opens a door, on the first free port
of a few that the job's key spells out, and greets whoever connects with the key and the store's port.
The others only listen, so another program on one of those ports is sent nothing.
"""

import hashlib
import socket
import threading
from contextlib import suppress

from harness.errors import Refusal
from harness.launcher.seat import Seat
from harness.placement import LOOPBACK

# Below Linux's ephemeral range and torchrun's 29400, and above most services.
DOOR_PORTS = range(20_000, 29_000)
# With a hundred jobs on a node, all five are taken once in six billion times.
DOORS = 5
KNOCK_S = 3.0


def ports(seat: Seat) -> list[int]:
    if seat.port is not None:
        return [seat.port]
    digests = (hashlib.sha256(f"{seat.key} {turn}".encode()).hexdigest() for turn in range(DOORS))
    return [DOOR_PORTS[int(digest, 16) % len(DOOR_PORTS)] for digest in digests]


def _listen(seat: Seat, port: int) -> socket.socket:
    """On one host, only on loopback."""
    if seat.host == LOOPBACK or not socket.has_dualstack_ipv6():
        return socket.create_server(
            (LOOPBACK if seat.host == LOOPBACK else "", port), backlog=socket.SOMAXCONN
        )
    return socket.create_server(
        ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN
    )


def open_door(seat: Seat, store_port: int) -> None:
    for port in ports(seat):
        try:
            door = _listen(seat, port)
        except OSError as error:
            reason = error
            continue
        greeting = _greeting(seat) + f"{store_port}\n".encode()
        threading.Thread(target=_greet, args=[door, greeting], name="harness-door", daemon=True).start()
        return
    raise Refusal(f"cannot listen on {seat.host}:{port}: {reason.strerror}. Give another with --master-port.")


def knock(seat: Seat) -> int | str:
    """The store's port, or else what the first door answered."""
    answers = []
    for port in ports(seat):
        try:
            with socket.create_connection((seat.host, port), KNOCK_S) as door, door.makefile("rb") as lines:
                line = lines.readline(200)
        except OSError as error:
            answers.append(error.strerror or "no answer")
            continue
        if line.startswith(_greeting(seat)) and line.endswith(b"\n"):
            return int(line.split()[-1])
        answers.append("another program listens there, or a job of another size")
    return answers[0]


def _greeting(seat: Seat) -> bytes:
    return f"dmon-harness {hashlib.sha256(f'{seat.key} {seat.size}'.encode()).hexdigest()} ".encode()


def _greet(door: socket.socket, greeting: bytes) -> None:
    while True:
        with suppress(OSError), door.accept()[0] as caller:
            caller.sendall(greeting)
