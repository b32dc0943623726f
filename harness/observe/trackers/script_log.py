"""Where every tool's numbers, settings, name and total meet, and how a tool's function is patched."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

from harness import frames
from harness.observe.recorder import Recorder
from harness.observe.trackers.config import Config
from harness.observe.trackers.label import Label
from harness.observe.trackers.readings import Readings
from harness.patching import Function, around, failed_probes, probe, uncompiled


class ScriptLog:
    """One for a process. `tool` is always the name of a file here, which is also its probe's."""

    def __init__(self, recorder: Recorder, find_total: bool) -> None:
        self.recorder, self._find_total, self._total = recorder, find_total, 0
        self.readings, self.config, self.label = Readings(recorder), Config(recorder), Label(recorder)
        # For each thread that is inside a framework that hands values on: 1 + the script's frames there.
        self._forwarding: dict[int, int] = {}

    def before(
        self, tool: str, owner: Any, name: str, note: Function | None = None, forwards: bool = False
    ) -> None:
        """Call `note` with the arguments of each call, which the tool may then change in place.

        With `forwards`, the call hands its values on to other tools, where they are not logged again.
        """
        guarded = probe(tool)(lambda args, kwargs: note and note(*args, **kwargs))

        @around(owner, name)
        @uncompiled
        def patched(original: Function, *args: Any, **kwargs: Any) -> Any:
            guarded(args, kwargs)
            with self._forward() if forwards and tool not in failed_probes else nullcontext():
                return original(*args, **kwargs)

    def after(self, tool: str, owner: Any, name: str, note: Callable[[Any], object]) -> None:
        """Call `note` with the object, when its method has returned."""
        guarded = probe(tool)(note)

        @around(owner, name)
        @uncompiled
        def patched(original: Function, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(instance, *args, **kwargs)
            guarded(instance)
            return result

    def add_metrics(self, tool: str, values: object) -> None:
        if not self._is_forwarded():
            self.readings.add(tool, values)

    def add_config(self, settings: object, replaces: bool = True) -> None:
        if not self._is_forwarded():
            self.config.add(settings, replaces)

    def resume_at(self, steps_done: int) -> None:
        """A framework's count of optimizer steps, as it begins to train."""
        if steps_done and not self.recorder.progress.steps_this_attempt:
            self.recorder.set_step(steps_done)

    def set_steps_left(self, steps: int | None) -> None:
        """Not the framework's total, which counts from 0 again when a script trains a second time."""
        total = 0 if steps is None else self.recorder.progress.step + steps
        if self._find_total and total != self._total and self.recorder.progress.steps_this_attempt:
            self._total = total
            self.recorder.log.write("info", total_steps=total)

    @property
    def steps_seen(self) -> int:
        return self.recorder.progress.steps_this_attempt

    @contextmanager
    def _forward(self) -> Iterator[None]:
        thread = threading.get_ident()
        outer, self._forwarding[thread] = self._forwarding.get(thread, 0), _script_frames() + 1
        try:
            yield
        finally:
            self._forwarding[thread] = outer

    def _is_forwarded(self) -> bool:
        """Not if the framework has called back into the script, which may log numbers of its own there."""
        depth = self._forwarding.get(threading.get_ident())
        return bool(depth) and depth == _script_frames() + 1


of = cache(ScriptLog)


def _script_frames() -> int:
    return sum(frames.is_script(frame.f_code.co_filename) for frame in frames.callers())
