"""One writer: the ranks meet where the script changes a file, and rank 0 makes the change for all."""

import inspect
import json
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.utils.data import Dataset

from harness import frames
from harness.context import RankContext
from harness.files.calls import Action, Change, FileCalls, Read, is_by_harness, is_within
from harness.files.copies import Copies, disk_of
from harness.parallel import guesses, trackers
from harness.parallel.mode import Mode
from harness.parallel.peers import Peers
from harness.patching import Function, around, unless_forked


class RankZero:
    """A rank that comes alone, or with another name, changes a private copy, unless it knows its rank."""

    def __init__(self, context: RankContext, mode: Mode, peers: Peers, source: guesses.Source) -> None:
        self._context, self._mode, self._peers, self._source = context, mode, peers, source
        self._calls, self._copies = FileCalls(self, guesses.SAVERS), Copies(context.config)
        self._is_ranked = context.config.script_kind not in (None, "single")
        # The step of each path's last change. None for text and folders, at which the ranks meet only once.
        self._changed: dict[str, int | None] = {}
        # Paths that rank 0 does not have, and call sites at which waiting for other ranks was in vain.
        self._own: set[str] = set()
        self._lone_sites: set[int] = set()

    def install(self) -> None:
        self._calls.install()
        around(type(os.environ), "__getitem__")(self._read_variable)
        around(dist.distributed_c10d, "init_process_group", dist)(self._open_group)
        self._watch_data_sets()
        if self._peers.rank > 0:
            trackers.disable(self._mode)

    def finish(self) -> None:
        store = self._context.store
        if store.check(["lone file"]) and (path := json.loads(store.get("lone file"))) not in self._changed:
            self._context.note(f"a file that rank 0 does not write is not kept, such as {path}.")

    def change(self, kind: Change, paths: list[str], action: Action) -> Any:
        path, is_ranked, is_first = paths[-1], self._knows_rank(), self._peers.rank == 0
        if not self._mode.is_active or (is_ranked and kind is Change.OPEN_TEXT):
            return action()
        step = None if kind in (Change.OPEN_TEXT, Change.FOLDER) else self._context.recorder.progress.step
        is_repeat = step is None and self._changed.get(path, 0) is None
        self._changed |= dict.fromkeys(paths, step) | {f"{Path(path).parent}{os.sep}": 0}
        if kind is Change.OPEN_TEXT and not (is_first or is_repeat):
            self._copies.take(path)
        meets = not is_repeat and self._calls.may_wait()
        if is_first:
            return self._lead(kind, paths, action) if meets else action()
        if meets and (result := self._follow(kind, paths)):
            return self._copies.stand_in(kind, paths, action, *result)
        mine = [each if is_ranked or is_within(each, self._own) else self._copies.of(each) for each in paths]
        return self._copies.change(kind, paths, action, mine)

    def path_to_read(self, kind: Read, path: str) -> str:
        """A checkpoint is rank 0's, under whatever name. Any other read finds what the rank has written."""
        key, peers = path + os.sep * (kind is Read.LISTING), self._peers
        if not (self._mode.is_active and (key in self._changed or kind is Read.CHECKPOINT)):
            return path
        is_single, step = not self._knows_rank(), self._changed.get(key, 0)
        if step is not None and (is_single or path in self._changed) and self._calls.may_wait():
            offer = None
            if peers.rank == 0 and is_single and step and os.access(path, os.R_OK):
                is_sent = kind is not Read.STATUS and self._context.store.check(["other disk"])
                offer = path, Path(path).read_bytes() if is_sent else None
            if (offer := peers.broadcast(f"read/{peers.call_key()}", offer)) and peers.rank > 0:
                return self._copies.replace(path, *offer)
        has_copy = peers.rank > 0 and is_single and not is_within(path, self._own)
        return self._copies.to_read(kind, path) if has_copy else path

    def _lead(self, kind: Change, paths: list[str], action: Action) -> Any:
        """Not before the others have come, since they may still read what was there."""
        site, context, results = frames.call_site(), self._context, []
        waits = not (site in self._lone_sites or context.is_alone or context.signals.received)
        waits &= kind is Change.MOVE_OR_REMOVE or not self._knows_rank()
        if waits and not self._peers.wait_for_others():
            self._lone_sites.add(site)

        def act() -> Any:
            try:
                results.append(shared := action())
            except (OSError, RuntimeError) as error:
                shared = error
            return paths, disk_of(paths[-1]), None if kind.opens and results else shared

        *_, error = self._peers.run_on_rank0("change", act)
        if not results:
            raise error
        return results[0]

    def _follow(self, kind: Change, paths: list[str]) -> list[Any]:
        """Rank 0's result, if it has made this very change on this rank's disk."""
        is_lone = (site := frames.call_site()) in self._lone_sites and not self._knows_rank()
        if is_lone or not (done := self._peers.run_on_rank0("change", lambda: None)):
            is_kept = self._knows_rank() or is_within(paths[-1], self._own)
            if not (is_lone or is_kept or kind is Change.MOVE_OR_REMOVE):
                self._context.store.set("lone file", json.dumps(paths[-1]))
            self._lone_sites.add(site)
            return []
        theirs, disk, result = done
        if not disk & disk_of(theirs[-1]):
            self._context.store.set("other disk", "1")
            self._own.update(paths)
        elif theirs == paths:
            return [result]
        elif theirs[-1] != (path := paths[-1]) and not os.access(path, os.F_OK):
            # Code that the harness cannot see may use a run's folder, or a file named for this process.
            is_run_folder = kind is Change.FOLDER and not self._context.recorder.progress.steps_this_attempt
            self._own.update([path] if is_run_folder or str(os.getpid()) in Path(path).name else [])
        return []

    def _knows_rank(self) -> bool:
        """Ranks may be mentioned in a branch that is not taken, so the script must also have asked."""
        if not self._is_ranked and any(map(sys.modules.__contains__, guesses.MPI_MODULES)):
            self._note_rank_asked()
        return self._is_ranked

    def _note_rank_asked(self) -> None:
        if not self._is_ranked and self._source.knows_ranks():
            self._is_ranked = True
            self._copies.give_up()

    def _read_variable(self, original: Function, environment: Any, name: Any) -> Any:
        if isinstance(name, str) and guesses.RANK_NAMES.fullmatch(name) and not is_by_harness():
            self._note_rank_asked()
        return original(environment, name)

    def _open_group(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._peers.rounds += 1  # It waits for all ranks, as a collective does.
        self._note_rank_asked()
        return original(*args, **kwargs)

    def _watch_data_sets(self) -> None:
        def inherited(kind: Any, /, **kwargs: Any) -> None:
            super(Dataset, kind).__init_subclass__(**kwargs)  # type: ignore[misc]

        def init_subclass(kind: Any, /, **kwargs: Any) -> None:
            inherited(kind, **kwargs)
            constructor = vars(kind).get("__init__")
            if (
                inspect.isfunction(constructor)
                and guesses.DOWNLOAD in inspect.signature(constructor).parameters
            ):
                around(kind, "__init__")(self._data_set_init)

        Dataset.__init_subclass__ = classmethod(unless_forked(init_subclass, inherited))  # type: ignore[assignment,method-assign]

    def _data_set_init(self, original: Function, data: Any, *args: Any, **kwargs: Any) -> None:
        """With `download=True`, rank 0 goes first, and the others find the files in place."""
        given = inspect.signature(original).bind_partial(data, *args, **kwargs)
        given.apply_defaults()
        build, is_first = partial(original, data, *args, **kwargs), self._peers.rank == 0
        if downloads := self._mode.is_active and given.arguments[guesses.DOWNLOAD] and self._calls.may_wait():
            self._peers.run_on_rank0("download", build if is_first else lambda: None)
        if not (downloads and is_first):
            build()
