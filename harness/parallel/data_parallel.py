"""The plug-in that makes a one-process script data-parallel, at each backward pass and optimizer step."""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from harness.context import RankContext
from harness.errors import Refusal, notify
from harness.observe.gpu import streams
from harness.observe.hooks import Backward, BatchSize, Plugin
from harness.parallel import caller, differences, guesses
from harness.parallel.averaging import Averaging
from harness.parallel.data.loaders import Sharding
from harness.parallel.data.same_batches import SameBatchCheck
from harness.parallel.data.same_data import SameDataCheck
from harness.parallel.default_group import DefaultGroup, GroupState
from harness.parallel.deferred import DeferredChecks, is_due
from harness.parallel.gpu import graphs
from harness.parallel.gpu.backend import BackendChoice
from harness.parallel.gpu.devices import Devices
from harness.parallel.mode import Mode
from harness.parallel.models import Models
from harness.parallel.peers import Peers
from harness.parallel.private_group import PrivateGroup
from harness.parallel.rank_zero import RankZero
from harness.parallel.seeds import Seeds
from harness.parallel.weights import WeightSync
from harness.patching import Function, around
from harness.tensors import parameters_of

# What an optimizer step adds to a rank's position, where a batch adds 1.
STEP_WEIGHT = 1009
# In a model's first steps, the script's generators are also looked for inside its objects.
SEARCHED_STEPS = 4


class DataParallel(Plugin):
    """Owns the other parts of parallel/. On one rank it only seeds, and opens the default group on demand."""

    def __init__(self, context: RankContext, command: list[str]) -> None:
        self._context, self._config, self._loop = context, context.config, context.loop
        self._mode = mode = Mode(context.config, context.loop.plugins)
        self._source = guesses.Source(context.config, command)
        self._devices = Devices(context, mode, self._source)
        backends = BackendChoice(context, self._devices)
        self._peers, self._group, self._models = Peers(context), PrivateGroup(context, backends), Models()
        self.default_group = DefaultGroup(context, mode, self._devices, backends, self._source)
        self.rank_zero = RankZero(context, mode, self._peers, self._source)
        self._seeds = Seeds(context, mode, self._peers, self._source)
        self._same_data = SameDataCheck(context, self._peers, self._seeds, self._source)
        self._sharding = Sharding(context, mode, self._peers, self._models, self._seeds, self._same_data)
        checks = DeferredChecks(self._group)
        self._weights = WeightSync(context, mode, self._peers, self._models, self._group, checks)
        self._averaging = Averaging(context, mode, self._models, self._group, self._weights)
        self._same_batches = SameBatchCheck(context, self._group, checks, self._source)
        self._graphs = graphs.AveragingGraphs(self._replay)
        self._backwards = 0
        # For each optimizer, the count of backward passes at its last step.
        self._stepped_at: dict[int, int] = {}
        self._has_announced = False
        # The step whose batch was last compared, and the batches fetched by then.
        self._checked = -1, 0
        # By call site, the steps of each optimizer made there, and where the job stood at its last new model.
        self._made_at: dict[int, str] = {}
        self._steps: Counter[str] = Counter()
        self._last_new_model: dict[str, tuple[int, int]] = {}

    def install(self) -> None:
        self.default_group.install()
        if self._mode.is_active:
            self._peers.start()
            self._mode.on_switch_to_observe.append(self._peers.stop)
            around(DistributedDataParallel, "__init__")(self._ddp_init)
            for part in (self._devices, self._sharding, self._weights, self.rank_zero):
                part.install()
            for plugin in (self._sharding, self):
                self._mode.plug_in(plugin)
            self._context.resumable["accumulation"] = self._averaging.accumulation
        self._seeds.install()
        self._context.resumable["seeds"] = self._seeds

    def finish(self, succeeded: bool) -> None:
        """After the script has ended. Raises Refusal if the ranks' weights differ."""
        self._peers.stop()
        self.default_group.finish(succeeded)
        try:
            if succeeded and self._mode.averages:
                self._averaging.finish()
                self._same_batches.finish()
            if succeeded and self._mode.is_active:
                self.rank_zero.finish()
                self._sharding.finish()
                self._require_a_step()
            elif isinstance(sys.exc_info()[1], RuntimeError | ValueError | AssertionError):
                self._sharding.explain_failure()
        finally:
            self._graphs.release()
            self._group.close(is_orderly=succeeded and self._mode.averages)

    def is_data_parallel(self) -> bool:
        return self._mode.averages

    def after_optimizer_init(self, optimizer: Optimizer) -> None:
        known = set(map(id, self._weights.all))
        is_new_model = known.isdisjoint(map(id, parameters_of(optimizer)))
        self._models.add(optimizer)
        self._made_at[id(optimizer)] = line = caller.line()
        if self._mode.averages:
            self._averaging.add_optimizer(optimizer)
        if self._mode.averages and is_new_model:
            self._refuse_model_per_batch(line)
            self._same_data.check_new_model(optimizer)
            self._same_batches.restart()
        if is_new_model and not self._sharding.is_in_pass:
            self._seeds.make_common()

    def run_backward(self, backward: Backward, run: Callable[..., None], keeps_graph: bool) -> bool:
        # A GPU's generator cannot be seeded during a capture.
        if not (is_captured := streams.is_capturing()):
            self._before_round()
        if not self._mode.averages:
            return False
        with self._averaging.accumulation.lock:
            self._average_pass(backward, run, keeps_graph, is_captured)
        if self._averaging.accumulation.was_touched:
            self._averaging.average_accumulated()
        return True

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        self._averaging.average_accumulated()
        if not self._mode.averages:
            return None
        # One that was unpickled or copied has never passed through __init__.
        if not self._models.knows(optimizer):
            self._models.add(optimizer)
            self._average_assigned()
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            if self._stepped_at.get(id(optimizer), 0) == self._backwards:
                self._average_assigned()
            self._averaging.join_backward_passes()
            if streams.is_capturing():
                self._averaging.prepare_for_replays()
        elif isinstance(optimizer, torch.optim.LBFGS):
            # Its line search decides by the loss, and must decide the same on all ranks.
            return (optimizer,), {"closure": lambda: self._mean(closure())}
        return None

    def after_step(self, optimizer: Optimizer) -> None:
        self._stepped_at[id(optimizer)] = self._backwards
        self._averaging.accumulation.after_step()
        self._steps[self._made_at.get(id(optimizer), "")] += 1

    def after_step_record(self, samples: int | None, batches: list[BatchSize]) -> None:
        """After the first step, tell the user what was changed."""
        self._models.after_step()
        if self._has_announced:
            return
        self._has_announced, ranks = True, self._group.size
        changes = ["equal starting weights", "gradients averaged"] if self._mode.averages else []
        if how := self._sharding.describe():
            changes.append(how)
        elif self._mode.averages and not self._loop.loaders.current:
            changes.append("other random numbers on each rank")
        if samples is None:
            batch = f"The global batch size is {ranks} times the script's."
        elif self._config.split_batch:
            whole = round(sum((each.samples or 0) * ranks / (each.weight or 1) for each in batches))
            batch = f"Global batch size {whole}, as in the script."
        else:
            batch = f"Global batch size {samples * ranks} ({ranks} x {samples})."
        notify(
            f"data-parallel on {ranks} ranks: {', '.join([*changes, 'files written by rank 0'])}. {batch} "
            'See "What differs from one process" in docs/scripts.md.'
        )
        self._devices.after_first_step(self._group.gpus)

    def _average_pass(
        self, backward: Backward, run: Callable[..., None], keeps_graph: bool, is_captured: bool
    ) -> None:
        loss, weight = backward.loss, backward.weight

        def run_weighted() -> None:
            if self._models.is_searching and not is_captured:
                self._note_differences(backward)
            if loss is None or weight == 1:
                run()
            else:
                run(torch.full_like(loss, weight))

        if (mean := self._averaging.run_backward(backward, run_weighted, keeps_graph)) is not None:
            self._backwards += 1
            # The script then prints what one process would, and `if loss < x: break` goes the same way on
            # each rank. A graph that is kept may need the value as it was.
            if loss is not None and not (keeps_graph or self._averaging.is_uneven):
                loss.data.copy_(mean)
            # With no loader to count them out, as in a policy gradient, a step's passes are an episode's.
            if (
                self._backwards > max(self._stepped_at.values(), default=0) + 1
                and not self._sharding.current()
            ):
                self._averaging.allow_uneven_passes()
        if is_captured:
            self._graphs.note_captured_round()
            self._same_batches.note_capture(backward)
        elif self._mode.averages:
            self._check_batch(backward)

    def _average_assigned(self) -> None:
        if streams.is_capturing():
            self._graphs.note_captured_round()
        else:
            self._before_round()
        self._averaging.average_assigned()

    def _before_round(self) -> None:
        self._averaging.position = self._sharding.position() + STEP_WEIGHT * self._steps.total()
        if self._sharding.is_in_pass:
            self._seeds.make_own()
        # With --split-batch, a batch that is not split must be the same on all ranks.
        is_equal = self._same_batches.began_equal
        if (is_equal or not self._sharding.current()) and not self._config.split_batch:
            self._seeds.make_drawn_own(self._same_batches.steps < SEARCHED_STEPS, is_equal)

    def _note_differences(self, backward: Backward) -> None:
        if (self._config.ranks_per_batch or 1) > 1:
            raise Refusal(
                "--ranks-per-batch cannot apply, since the harness gives each rank of this script its own "
                "batches. Leave that option out, or pass --observe if the script splits its model itself."
            )
        roots = self._models.roots()
        if self._sharding.is_in_pass:
            differences.refuse_optimized_batch(backward, self._models.optimized(), roots)
        # A backward pass outside the training loader's may be for a saliency map.
        if ((this := self._sharding.current()) and this.shard.is_active) or not self._sharding.fetched:
            for message in differences.find(backward, roots, self._group.size, self._config.split_batch):
                self._context.note(message)

    def _check_batch(self, backward: Backward) -> None:
        step, sharding = self._peers.progress.steps_this_attempt, self._sharding
        if step == self._checked[0]:
            return
        if self._config.split_batch and not (
            step or self._loop.loaders.current or streams.is_on_side_stream()
        ):
            raise Refusal(
                f"--split-batch cuts a DataLoader's batches, and {caller.line()} reads from "
                "none. Leave that option out, and divide the script's batch size by the number of ranks."
            )
        this, has_fetched = sharding.current(), sharding.fetched > self._checked[1]
        is_known = bool(this and has_fetched and (this.is_late or not this.shard.is_active))
        self._checked, began_equal = (step, sharding.fetched), self._same_batches.began_equal
        self._same_batches.check(backward, self._weights.all, bool(this and has_fetched), is_known)
        if self._same_batches.are_equal_and_moving and not self._config.split_batch:
            self._seeds.make_undrawn_own()
        if sharding.is_in_pass and is_due(step + 1) and not self._source.knows_ranks():
            self._same_data.check_permutations(differences.batch_rows(backward))
        if self._same_batches.began_equal and not began_equal:
            self._before_round()

    def _refuse_model_per_batch(self, line: str) -> None:
        """As the inner loop of meta-learning or of an attack has."""
        now = self._steps.total() - self._steps[line], self._sharding.fetched
        before, self._last_new_model[line] = self._last_new_model.get(line, now), now
        if now[0] == before[0] + 1 or (now[1] == before[1] + 1 and self._sharding.is_in_pass):
            raise differences.per_batch_refusal(f"the optimizer at {line} tunes new tensors for each batch")

    def _require_a_step(self) -> None:
        has_worked = self._sharding.fetched or self._loop.model() is not None
        if has_worked and not self._peers.progress.step and self.default_group.state is GroupState.UNOPENED:
            why = (
                "If it skips batches of another size than its own, leave out --split-batch. "
                * self._config.split_batch
            )
            raise Refusal(
                "the script has ended, and has drawn batches or run its model, but the harness saw no "
                f"training step. {why}If it only evaluates, or updates weights with neither backward() nor "
                "an optimizer, run it on one rank."
            )

    def _replay(self, run: Callable[[], None]) -> None:
        self._backwards += 1
        self._averaging.position = self._sharding.position()
        self._averaging.replay(run)
        self._same_batches.check_replay()

    def _ddp_init(self, original: Function, *args: Any, **kwargs: Any) -> None:
        self._mode.stop_averaging()
        original(*args, **kwargs)

    def _mean(self, loss: Any) -> Any:
        if not self._mode.averages:
            return loss
        is_tensor = isinstance(loss, Tensor)
        mean = self._group.all_gather([float(loss.detach() if is_tensor else loss)]).mean().item()
        return torch.full_like(loss, mean) if is_tensor else mean
