"""Restores what `harness.resume` was given, and has all ranks save it at one and the same step."""

import copy
import json
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from harness import checkpoints
from harness.context import Context
from harness.errors import EXIT_REQUEUE, Refusal, say
from harness.resuming import State

DEFAULT_EVERY_S = 600.0
# Ranks ask each other about signals this often, so that short steps do not pay for it each time.
CONFER_EVERY_S = 0.5
# And at least this often, since steps can turn slow.
MAX_STEPS_UNCONFERRED = 20
# A rank that wants to stop adds this to the count of those present.
STOP_VOTE = 1 << 32
# The store refuses values of 8 MiB.
PIECE_BYTES = 4 << 20


class Keeper:
    def __init__(
        self,
        context: Context,
        state: State,
        parts: dict[str, Any],
        folder: Path,
        every: int | None,
        keep: int,
    ) -> None:
        if context.signals.is_deferred:
            raise Refusal("harness.resume was called twice. Give all the parts to one call.")
        if sharded := [name for name, part in parts.items() if checkpoints.is_sharded(part)]:
            raise Refusal(
                f"harness.resume saves rank 0's copy, but {sharded[0]} is sharded over the ranks. "
                "Save it with torch.distributed.checkpoint or the framework's own checkpoints."
            )
        self._context, self._state, self._parts = context, state, parts
        self._folder, self._every, self._keep = folder, every, keep
        self._rank, self._size = context.placement.rank, context.placement.world_size
        self._store = dist.PrefixStore("resume", context.store)
        self._random_state: dict[str, Any] | None = None
        self._is_in_loop = False
        self._restore()
        context.progress.step, context.progress.step_is_told = state.step, True
        self._seen_step = self._saved_step = self._conferred_step = self._confer_at = state.step
        self._saved_at = self._conferred_at = time.monotonic()
        self._round = 0
        context.on_next_batch.append(self.between_steps)
        context.on_step_end.append(self._check_loop)
        context.signals.defer()

    def between_steps(self) -> None:
        """The last step is whole, scheduler and counters included, and the next has drawn nothing yet."""
        if not self._is_in_loop and self._random_state:
            # Only now, so that all before the loop (a random split, say) draws as it did the first time.
            checkpoints.restore_random_state(self._random_state)
        self._is_in_loop = True
        step = self._context.progress.step
        if step == self._seen_step:
            return
        self._seen_step = step
        stop, due = self._confer(step) if step >= self._confer_at else (False, False)
        if self._every:
            due = step // self._every > self._saved_step // self._every
        if stop or due:
            self._save(step, announce=stop)
        if stop:
            raise SystemExit(EXIT_REQUEUE)

    def _check_loop(self) -> None:
        if not self._is_in_loop:
            raise Refusal(
                "harness.resume cannot tell where a turn of this loop begins, since it is not over a "
                "DataLoader. Write it as `for step in state.steps(total):`."
            )

    def _confer(self, step: int) -> tuple[bool, bool]:
        """Whether any rank has had a signal, and whether it is time to save. The last to arrive decides."""
        self._round += 1
        now = time.monotonic()
        votes = self._store.add(f"votes/{self._round}", 1 + STOP_VOTE * bool(self._context.signals.received))
        if votes % STOP_VOTE == self._size:
            steps_per_s = (step - self._conferred_step) / max(now - self._conferred_at, 1e-6)
            gap = min(int(steps_per_s * CONFER_EVERY_S), MAX_STEPS_UNCONFERRED)
            verdict = [votes > STOP_VOTE, now - self._saved_at >= DEFAULT_EVERY_S, gap]
            self._store.set(f"verdict/{self._round}", json.dumps(verdict))
            for used in ("votes", "verdict"):
                self._store.delete_key(f"{used}/{self._round - 1}")
        stop, due, gap = json.loads(self._store.get(f"verdict/{self._round}"))
        self._conferred_step, self._conferred_at, self._confer_at = step, now, step + gap
        return stop, due

    def _save(self, step: int, announce: bool) -> None:
        progress = self._context.progress
        phase, progress.phase = progress.phase, "checkpoint"
        own = {
            "random": checkpoints.random_state(),
            "extra": self._state.extra,
            "harness": {name: part.state_dict() for name, part in self._context.resumable.items()},
        }
        ranks = self._gather(step, checkpoints.to_bytes(own))
        if self._rank == 0:
            self._write(step, ranks, announce)
            if announce:
                self._store.set("saved", "")
        elif announce:
            self._store.wait(["saved"])
        progress.phase = phase
        self._saved_step, self._saved_at = step, time.monotonic()

    def _gather(self, step: int, data: bytes) -> list[Any]:
        """Each rank's own state, on rank 0."""
        if self._rank != 0:
            starts = range(0, len(data), PIECE_BYTES)
            for piece, start in enumerate(starts):
                self._store.set(f"{step}/{self._rank}/{piece}", data[start : start + PIECE_BYTES])  # type: ignore[arg-type]
            self._store.set(f"{step}/{self._rank}", str(len(starts)))
            return []
        gathered = [data]
        for key in (f"{step}/{rank}" for rank in range(1, self._size)):
            gathered.append(b"".join(self._take(f"{key}/{piece}") for piece in range(int(self._take(key)))))
        return [checkpoints.from_bytes(each) for each in gathered]

    def _take(self, key: str) -> bytes:
        value = self._store.get(key)
        self._store.delete_key(key)
        return value

    def _write(self, step: int, ranks: list[Any], announce: bool) -> None:
        passes = getattr(self._context.resumable.get("data"), "epoch", 0)
        content = {
            "step": step,
            "epoch": self._state._loops.get("epoch", passes),
            "turn": self._state._loops.get("turn", 0),
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
            "ranks": ranks,
        }
        try:
            path = checkpoints.write(self._folder, content, self._keep)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as the latter.
            say(f"warning: step {step} was not saved to {self._folder}; earlier checkpoints stay: {error}")
            return
        self._context.log.write("checkpoint", step=step, path=str(path))
        if announce:
            say(f"saved step {step} to {path} after a signal; exiting with {EXIT_REQUEUE}")

    def _restore(self) -> None:
        if self._rank == 0:
            newest = checkpoints.newest_readable(self._folder)
            self._store.set("from", newest.name if newest else "")
        if not (name := self._store.get("from").decode()):
            return
        path = self._folder / name
        if not path.exists():
            raise Refusal(f"rank {self._rank} cannot see {path}. Give folder= a disk that all nodes share.")
        content = checkpoints.read(path)
        if len(content["ranks"]) != self._size:
            raise Refusal(
                f"{path} was saved by {len(content['ranks'])} ranks and this job has {self._size}, so the "
                "place in the data is lost. Run on as many as before, or start a run with another --name."
            )
        if content["parts"].keys() != self._parts.keys():
            raise Refusal(
                f"{path} holds {', '.join(content['parts'])}, but harness.resume was given "
                f"{', '.join(self._parts)}. Give it the same, or start a run with another --name."
            )
        for name, part in self._parts.items():
            # A module copies the values. Anything else might keep them, still mapped to a file that will go.
            saved = content["parts"][name]
            part.load_state_dict(saved if isinstance(part, torch.nn.Module) else copy.deepcopy(saved))
        own = copy.deepcopy(content["ranks"][self._rank])
        for name, part in self._context.resumable.items():
            if name in own["harness"]:
                part.load_state_dict(own["harness"][name])
        self._random_state = own["random"]
        state = self._state
        state.extra.update(own["extra"])
        state.step, state.epoch, state._loops["turn"] = content["step"], content["epoch"], content["turn"]
        if self._rank == 0:
            say(f"resuming from step {state.step} ({path})")
