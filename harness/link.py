"""What passes between a launcher and a rank that it starts: a ticket down, and notes back up."""

import json
import os
import signal
from contextlib import suppress
from dataclasses import asdict, dataclass
from enum import Enum

from harness.placement import Placement

TICKET_VARIABLE = "DMON_HARNESS_TICKET"
# Asks a rank for its stack. Schedulers and frameworks have taken SIGUSR1 and SIGUSR2, and this one
# is harmless to a process that does not expect it yet.
STACK_SIGNAL = signal.SIGURG


class Note(Enum):
    ALIVE = "alive"
    MOVED = "moved"
    # The script has a SIGTERM handler, so it is worth waiting for.
    HANDLES = "handles"
    # `harness.resume` will checkpoint after a signal.
    RESUMES = "resumes"
    # A restart would only be refused again.
    REFUSED = "refused"
    # With the exit code. The process itself may take a while yet to go.
    ENDED = "ended"
    # With the reason why the log cannot be written.
    DISK = "disk"


@dataclass(frozen=True)
class Ticket:
    placement: Placement
    run_dir: str
    attempt: int
    last_step: int
    job_id: str | None
    store_host: str
    store_port: int
    launcher_pid: int
    notes_fd: int = -1
    stack_fd: int = -1

    def as_variable(self) -> dict[str, str]:
        return {TICKET_VARIABLE: json.dumps(asdict(self))}

    def tell(self, note: Note, detail: object = "") -> None:
        with suppress(OSError):
            os.write(self.notes_fd, f"{note.value} {json.dumps(detail)}\n".encode())


def take_ticket() -> Ticket:
    """The ticket is this process's alone: no child of the script inherits it or its descriptors."""
    fields = json.loads(os.environ.pop(TICKET_VARIABLE))
    ticket = Ticket(**fields | {"placement": Placement(**fields["placement"])})
    for fd in (ticket.notes_fd, ticket.stack_fd):
        os.set_inheritable(fd, False)
        os.set_blocking(fd, False)
    return ticket


def read_note(line: bytes) -> tuple[Note, object]:
    name, _, detail = line.decode().partition(" ")
    return Note(name), json.loads(detail)
