"""Shards the loaders that train, and leaves all others whole and in order.

Which is which has to be guessed when a pass begins. Only an optimizer step proves it.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import repeat, starmap
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from harness import frames, rng
from harness.context import RankContext
from harness.errors import Refusal, notify
from harness.observe.hooks import BatchSize, Epoch, Loader, Plugin, StartIterator
from harness.observe.loader import own_sampler
from harness.parallel import caller, guesses
from harness.parallel.data import iterators
from harness.parallel.data.batches import rows
from harness.parallel.data.same_data import SameDataCheck
from harness.parallel.data.shard import Shard
from harness.parallel.data.shuffle import ShuffleSeeds
from harness.parallel.mode import Mode
from harness.parallel.models import Models
from harness.parallel.peers import ALL_GATHER_TIMEOUT_S, BROADCAST_TIMEOUT_S, Peers
from harness.parallel.seeds import Seeds
from harness.patching import Function, around, unless_forked
from harness.samplers import has_plain_sampler

# What leaving a pass early adds to a rank's position: more than any run of skipped batches.
LEFT_EARLY = 61


@dataclass
class LoaderInfo:
    """What is known of one loader."""

    # The call site that made it.
    made_at: int = 0
    # The script has sharded it itself, or each rank has collected its data.
    has_own_data: bool = False
    was_sharded: bool = False
    trains: bool = False
    latest: "Pass | None" = None
    # For each guess of whether it trains, a line that computed with its length by that guess.
    measured_at: dict[bool, str] = field(default_factory=dict)


@dataclass(eq=False)
class Pass:
    """One `iter(loader)`."""

    info: LoaderInfo
    shard: Shard
    # The two call sites, the grad mode and the model's mode, by which a proof is remembered.
    situation: tuple[int, int, bool, bool]
    # By --shard or --no-shard, or because the loader can have no other use.
    is_certain: bool
    line: str = field(default_factory=caller.line)
    function: object = field(default_factory=lambda: next((f.f_code for f in caller.script_frames()), None))
    fetched: int = 0
    # Of those, the batches that count towards the rank's position. Above 0 once a backward pass has run.
    counted: int = 0
    has_forward: bool = False
    # It was whole until a step proved that it trains.
    is_late: bool = False


class Sharding(Plugin):
    """Guesses each pass's use, and checks the guess against what follows."""

    def __init__(
        self,
        context: RankContext,
        mode: Mode,
        peers: Peers,
        models: Models,
        seeds: Seeds,
        data: SameDataCheck,
    ) -> None:
        self._context, self._mode, self._peers, self._models = context, mode, peers, models
        self._seeds, self._same_data, self._shuffles = seeds, data, ShuffleSeeds(context, peers, seeds)
        self._split, self._epochs = context.config.split_batch, context.loop.loaders
        self._loaders: weakref.WeakKeyDictionary[Loader, LoaderInfo] = weakref.WeakKeyDictionary()
        self._passes: weakref.WeakKeyDictionary[Epoch, Pass] = weakref.WeakKeyDictionary()
        self._open_passes: set[Pass] = set()
        # The situations in which a pass has trained, and whether it took a step to show that.
        self._proven: dict[object, bool] = {}
        self._sharded: set[object] = set()
        self._told = dict.fromkeys(context.config.shard, True) | dict.fromkeys(context.config.no_shard, False)
        self._unused = set(self._told)
        self._counts: Counter[str] = Counter()
        self._wrong_guess: str | None = None
        # The batch size of the last loader that was read, and the rows of its batch if that was a shard.
        self._sizes: tuple[int | None, int | None] = None, None

    def install(self) -> None:
        around(DataLoader, "__init__")(self._loader_init)
        around(DataLoader, "__len__")(self._length)
        iterators.install()
        self._context.resumable["sharding"] = self

    def state_dict(self) -> dict[str, Any]:
        return {"proven": self._proven}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._proven |= state["proven"]

    @property
    def fetched(self) -> int:
        """Batches, from any loader that the script has not sharded itself."""
        return self._counts["fetched"]

    @property
    def is_in_pass(self) -> bool:
        return bool(self._open_passes)

    def position(self) -> int:
        """At a backward pass. Equal on ranks that have drawn as many batches, and left as many loops."""
        self._check_guesses()
        for each in self._open_passes:
            self._counts["position"] += each.fetched - each.counted
            each.counted = each.fetched
        return self._counts["position"]

    def current(self) -> Pass | None:
        """The pass that gave this step's batch, unless that was a look at one batch, long ago."""
        passes = ((e, self._passes.get(e)) for e in reversed(self._epochs.current))
        return next(
            (p for e, p in passes if p and (e.is_open or (p.shard.is_active and self._seeds.own))), None
        )

    def finish(self) -> None:
        self._check_guesses()
        if self._unused:
            raise Refusal(f"--shard or --no-shard names {min(self._unused)}, which has used no DataLoader.")

    def explain_failure(self) -> None:
        full, count = self._sizes
        if full and count and count < full:
            way_out = "leave out --split-batch" if self._split else "give the loader drop_last=True"
            notify(
                f"this rank's last batch had {count} samples, not {full}. If the script failed because it "
                f"expects {full}, take the size from the batch, or {way_out}."
            )

    def wrap_loader(self, loader: Loader, epoch: Epoch, start: StartIterator) -> Iterator[Any]:
        self._check_guesses()
        if (this := self._plan(loader, epoch)) is None:
            return start()
        # After `batches = iter(loader)`, only the line that takes the first batch tells their use.
        origin = None if this.shard.is_active or this.is_certain else rng.LoaderState.of(loader)
        source, site = self._open(loader, epoch, this, start), frames.call_site()

        def fetch() -> Any:
            nonlocal origin, source
            if (
                origin
                and site != frames.call_site()
                and self._guess(loader, this)
                and self._begin(loader, epoch, this)
            ):
                with origin.replayed(loader):
                    source = self._open(loader, epoch, this, start)
            origin = None
            is_training_thread = threading.get_ident() == self._peers.progress.thread
            if this.shard.is_active and is_training_thread:
                self._open_passes.add(this)
                # Lazy layers draw their weights in the first forward pass.
                if this.fetched or not any(map(nn.parameter.is_lazy, self._models.optimized())):
                    self._seeds.make_own()
            try:
                batch = next(source)
            except StopIteration:
                self._end(this, epoch, is_complete=True)
                self._check_guesses()
                raise
            if this.is_late:
                self._context.note(
                    f"the loop at {this.line} proved to train only at its first step, so every rank has "
                    f"trained on its first batches. Pass --shard {this.line} to shard it from the start."
                )
            this.fetched += 1
            self._counts["fetched"] += 1
            if is_training_thread:
                self._sizes = loader.batch_size, rows(batch) if this.shard.is_active else None
            epoch.weight = this.shard.weights.popleft() if this.shard.weights else 1.0
            return batch

        weakref.finalize(fetch, unless_forked(self._end), this, epoch, False).atexit = False
        # Unlike a generator, this goes on after an error that the script catches.
        return starmap(fetch, repeat(()))

    def before_batch(self, epoch: Epoch) -> None:
        if (this := self._passes.get(epoch)) and this.fetched:
            this.has_forward |= self._peers.progress.phase in ("forward", "eval")

    def after_step_record(self, samples: int | None, batches: list[BatchSize]) -> None:
        for epoch in self._epochs.current if batches else ():
            if epoch.trains and (this := self._passes.get(epoch)):
                if not (this.shard.is_active or this.is_certain or this.info.has_own_data):
                    self._proven[this.situation] = True
                    loaders = [loader for loader, info in self._loaders.items() if info is this.info]
                    this.is_late = epoch.is_open and any(self._activate(each, this) for each in loaders)
                if this.shard.is_active:
                    this.info.trains = True
                    self._proven.setdefault(this.situation, False)
                    self._check_length(this)
                if this.shard.is_active and not (epoch.is_open or self._open_passes):
                    self._seeds.make_common()

    def describe(self) -> str | None:
        """How the current step's batches were sharded, for a message."""
        sharded = [e for e in self._epochs.current if (this := self._passes.get(e)) and this.shard.is_active]
        if not sharded or self._split:
            return "each batch split" if sharded else None
        has_sampler = any(epoch.order for epoch in sharded)
        return "data sharded by DistributedSampler" if has_sampler else "batches assigned round-robin"

    def _option(self) -> bool | None:
        """What --shard or --no-shard says of a line that is now running."""
        line = next((line for line in caller.lines() if line in self._told), None) if self._told else None
        self._unused -= {line}
        return None if line is None else self._told[line]

    def _guess(self, loader: Loader, this: Pass | None = None) -> bool:
        if (told := self._option()) is not None:
            return told

        def is_doubtful() -> bool:
            """A loop's training loaders are all read before its first backward pass."""
            if this is None or this.info.was_sharded or this.situation in self._sharded:
                return False
            return any(each.counted for each in self._open_passes) or guesses.named_for_evaluation(loader)

        state = self._models.has_had_optimizer, self._models.training()
        return torch.is_grad_enabled() and guesses.loop_trains(*state, is_doubtful)

    def _plan(self, loader: Loader, epoch: Epoch) -> Pass | None:
        info, told = self._loaders.setdefault(loader, LoaderInfo()), self._option()
        if not self._may_shard(loader, info):
            if self._split and self._mode.is_active and self._guess(loader):
                raise Refusal(
                    f"--split-batch cannot apply, since the script shards the loader at {caller.line()} "
                    "itself. Leave that option out, and divide its batch size by the number of ranks."
                )
            return None
        situation = info.made_at, frames.call_site(), torch.is_grad_enabled(), self._models.training()
        self._counts["turn"] += self._context.is_alone and situation in self._proven
        this = Pass(info, self._shard(loader, False), situation, is_certain=told is not None)
        info.latest = self._passes[epoch] = this
        # One that trains already has been resumed from a checkpoint.
        if told is not False and (epoch.trains or self._proven.get(situation) or self._guess(loader, this)):
            self._begin(loader, epoch, this)
        return this

    def _begin(self, loader: Loader, epoch: Epoch, this: Pass) -> bool:
        if self._activate(loader, this):
            self._seeds.begin_training()
            if has_plain_sampler(loader) and not self._split:
                epoch.order = epoch.order or self._shuffles.next(loader, this.situation[:2])
        return this.shard.is_active

    def _activate(self, loader: Loader, this: Pass) -> bool:
        if not self._same_data.holds(loader, this.info.made_at, this.line):
            this.info.has_own_data = True
            return False
        if self._split and iterators.lacks_indices(loader, True) and not this.is_certain:
            self._require_batch_first(loader, this)
        self._models.before_pass()
        this.shard.is_active = this.info.was_sharded = True
        self._sharded.add(this.situation)
        return True

    def _require_batch_first(self, loader: Loader, this: Pass) -> None:
        modules = (module for root in self._models.roots() for module in root.modules())
        sequential = (
            m for m in modules if isinstance(m, nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention)
        )
        is_stacked = loader.collate_fn is torch.utils.data.default_collate
        if not is_stacked and not all(getattr(module, "batch_first", False) for module in sequential):
            raise Refusal(
                f"--split-batch would cut the batches at {this.line} along their first dimension, which for "
                f"this model may be time. Leave that option out, or pass --shard {this.line} if it is not."
            )

    def _end(self, this: Pass, epoch: Epoch, is_complete: bool) -> None:
        """Also runs when an exception drops the iterator, and must then neither raise nor wait long."""
        if is_complete and self._peers.progress.steps_this_attempt and not this.shard.is_active:
            self._check_length(this)
        if this not in self._open_passes:
            return
        self._open_passes.remove(this)
        if this.counted:
            self._counts["position"] += this.fetched - this.counted + LEFT_EARLY * (not is_complete)
        elif this.has_forward and not (this.is_certain or epoch.has_backward):
            self._wrong_guess = (
                f"the loop at {this.line} looked like training, so each rank got only a shard of its data, "
                f"but it has run no backward pass. If it evaluates, pass --no-shard {this.line}."
            )
        elif is_complete and this.fetched and not epoch.has_backward:
            self._context.note(f"the loop at {this.line} was sharded, and has skipped all of its batches.")
        # With `next(iter(loader))` in each step, the step is still to come.
        is_before_step = not epoch.has_backward and this.fetched == 1 and this.situation in self._proven
        if not (self._open_passes or is_before_step) and threading.get_ident() == self._peers.progress.thread:
            self._seeds.make_common(BROADCAST_TIMEOUT_S if is_complete else ALL_GATHER_TIMEOUT_S)

    def _check_guesses(self) -> None:
        if self._wrong_guess:
            raise Refusal(self._wrong_guess)

    def _check_length(self, this: Pass) -> None:
        trains = this.info.trains
        if (line := this.info.measured_at.get(not trains)) and not this.is_certain:
            told, use, option = (
                ("the whole", "trains", "") if trains else ("a shard's", "does not train", "no-")
            )
            raise Refusal(
                f"len() at {line} gave {told} length of a loader that {use}, so what the script computes "
                f"from it is wrong. Pass --{option}shard {line}."
            )

    def _open(self, loader: Loader, epoch: Epoch, this: Pass, start: StartIterator) -> Iterator[Any]:
        def may_share(first: object) -> bool:
            if this.shard.is_active and not this.info.trains:
                this.info.has_own_data = not self._same_data.draws_alike(first, this.line)
            return not this.info.has_own_data

        return iterators.open_shard(loader, this.shard, epoch.order, start, self._seeds, may_share)

    def _may_shard(self, loader: Loader, info: LoaderInfo) -> bool:
        return self._mode.is_active and own_sampler(loader) is None and not info.has_own_data

    def _shard(self, loader: Loader, is_active: bool) -> Shard:
        # Left alone, rank 0 takes each shard in turn, with the batch size and the steps that it had.
        rank = (self._peers.rank + self._counts["turn"]) % self._peers.size
        return Shard(loader, rank, self._peers.size, self._split, is_active)

    def _loader_init(self, original: Function, loader: Loader, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        self._loaders[loader] = LoaderInfo(made_at=frames.call_site())

    def _length(self, original: Function, loader: Loader) -> int:
        whole: int = original(loader)
        info = self._loaders.setdefault(loader, LoaderInfo())
        if not self._may_shard(loader, info):
            return whole
        if (trains := self._option()) is None:
            function = next((frame.f_code for frame in caller.script_frames()), None)
            if info.latest and (info.latest.function is function or not info.trains):
                return info.latest.shard.length(loader, whole)
            trains = torch.is_grad_enabled() and (info.trains or not guesses.named_for_evaluation(loader))
            if not info.trains and guesses.computes_with_length():
                info.measured_at[trains] = caller.line()
        return self._shard(loader, trains).length(loader, whole)
