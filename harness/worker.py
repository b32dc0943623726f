"""One rank, from its `start` record to its `end`. The launcher runs this module."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from harness import context as contexts
from harness import options, script
from harness.context import Context, Progress
from harness.errors import EXIT_REFUSED, EXIT_REQUEUE, Refusal, say
from harness.heartbeat import Heartbeat
from harness.link import STACK_SIGNAL, Note, Ticket, take_ticket
from harness.masking import mask, scrub, secrets_in
from harness.placement import LOOPBACK
from harness.records import FORMAT_VERSION, Log
from harness.signals import Signals, die_of

if TYPE_CHECKING:
    from torch.distributed import Store

PR_SET_PDEATHSIG = 1
# The launcher ends a rank whose peer has died, so waiting for a live one needs no tight limit.
STORE_TIMEOUT = timedelta(days=1)
# An exception's text can hold a whole tensor or data set.
MAX_ERROR_CHARS = 20_000


class Worker:
    def __init__(self, ticket: Ticket, argv: list[str]) -> None:
        self._ticket = ticket
        self._pid = os.getpid()
        self._has_ended = False
        given, place, run_dir = options.parse(argv), ticket.placement, Path(ticket.run_dir)
        log = Log(run_dir / f"rank{place.rank}.jsonl", partial(ticket.tell, Note.DISK), given.log_every)
        log.write_ahead(
            "start",
            v=FORMAT_VERSION,
            rank=place.rank,
            world_size=place.world_size,
            host=socket.gethostname(),
            pid=self._pid,
            attempt=ticket.attempt,
            local_rank=place.local_rank,
            launcher=place.launcher or "harness",
            job_id=ticket.job_id,
            argv=mask([*["-m"] * given.is_module, given.script, *given.args]),
            total_steps=given.total_steps,
            log_every=given.log_every if given.log_every > 1 else None,
        )
        self._context = contexts.current = Context(
            options=given,
            placement=place,
            run_dir=run_dir,
            attempt=ticket.attempt,
            log=log,
            signals=Signals(ticket.tell),
            open_store=self._open_store,
            progress=Progress(step=ticket.last_step),
        )
        os.register_at_fork(after_in_child=lambda: setattr(contexts, "current", None))
        self._heartbeat = Heartbeat(self._context, ticket.tell)
        self._context.signals.install(before_dying=lambda: self._end("stopped", None))
        os._exit = partial(self._exit_at_once, os._exit)

    def run(self) -> int:
        """Run the script, and give its exit code."""
        try:
            self._run_script()
        except SystemExit as leaving:
            code = _exit_code(leaving)
            self._end(self._status(code), code)
        except Refusal as refusal:
            code = EXIT_REFUSED
            say(str(refusal))
            self._ticket.tell(Note.REFUSED)
            self._end("failed", code, refusal)
        except KeyboardInterrupt as interrupt:
            code = 128 + signal.SIGINT
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Under Slurm it comes twice.
            _print(interrupt)
            self._context.signals.received = signal.SIGINT
            self._end("stopped", code)
        except BaseException as error:
            code = 1
            _print(error)
            self._end(self._status(code), code, error)
        else:
            code = 0
            self._end(self._status(code), code)
        return code

    def _run_script(self) -> None:
        from harness import training  # Loads torch, which takes long enough to belong after `start`.

        self._master_store = self._hold_master_port()
        training.install(self._context)
        try:
            script.run(self._context.options)
            self._context.clean_exit = True
        except SystemExit as leaving:
            self._context.clean_exit = leaving.code in (None, 0)
            raise
        finally:
            if os.getpid() == self._pid:
                training.finish(self._context)

    def _exit_at_once(self, leave: Callable[[int], NoReturn], status: int) -> NoReturn:
        """Scripts call `os._exit` to skip a slow shutdown, which must not cost the log its last lines."""
        try:
            self._end(self._status(status % 256), status % 256)
        finally:
            leave(status)

    def _open_store(self) -> Store:
        import torch.distributed as dist

        ticket = self._ticket
        store = dist.TCPStore(ticket.store_host, ticket.store_port, timeout=STORE_TIMEOUT)
        return dist.PrefixStore(f"ranks/{ticket.attempt}", store)

    def _hold_master_port(self) -> Store | None:
        """A script's own `init_process_group` would listen on every interface, but it joins this server."""
        from harness import stores

        place = self._ticket.placement
        if place.rank != 0 or place.launcher is None or self._ticket.store_host != LOOPBACK:
            return None
        return stores.serve(LOOPBACK, int(os.environ["MASTER_PORT"]), STORE_TIMEOUT)

    def _status(self, code: int) -> str:
        received = self._context.signals.received
        # A script may well handle SIGUSR1 and train on, so that signal alone does not make it a stop.
        if received == signal.SIGTERM or code == EXIT_REQUEUE:
            return "stopped"
        return "failed" if code else "finished"

    def _end(self, status: str, code: int | None, error: BaseException | None = None) -> None:
        if self._has_ended or os.getpid() != self._pid:
            return
        self._has_ended = self._context.signals.is_held = True
        log, received = self._context.log, self._context.signals.received
        if code is not None:
            self._ticket.tell(Note.ENDED, code)
        self._context.settle_step()
        log.drain()
        self._heartbeat.stop()
        log.write_ahead(
            "end",
            status=status,
            exit_code=code,
            signal=received.name if received else None,
            error=None if error is None else _describe(error, secrets_in(self._context.options.args)),
        )
        log.close()
        self._context.signals.is_held = False


def _exit_code(leaving: SystemExit) -> int:
    if leaving.code is None or isinstance(leaving.code, int):
        return (leaving.code or 0) % 256
    print(leaving.code, file=sys.stderr)
    return 1


def _print(error: BaseException) -> None:
    error.__traceback__ = script.from_script(error.__traceback__)
    sys.excepthook(type(error), error, error.__traceback__)


def _describe(error: BaseException, secrets: list[str]) -> dict[str, str]:
    summary = traceback.TracebackException(type(error), error, script.from_script(error.__traceback__))
    return {
        "type": type(error).__name__,
        "message": scrub(str(summary), secrets)[:MAX_ERROR_CHARS],
        "traceback": scrub("".join(summary.format()), secrets)[-MAX_ERROR_CHARS:],
    }


def _die_with(launcher_pid: int) -> None:
    """Not even a SIGKILL to the launcher leaves a rank behind, holding its GPU."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != launcher_pid:
        die_of(signal.SIGTERM)


def main() -> int:
    ticket = take_ticket()
    _die_with(ticket.launcher_pid)
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, ticket.stack_fd, all_threads=False)
    return Worker(ticket, sys.argv[1:]).run()
