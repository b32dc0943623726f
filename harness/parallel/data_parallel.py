"""The plug-in that makes a one-process script data-parallel, at each backward pass and optimizer step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from harness.context import RankContext
from harness.errors import notify
from harness.observe.hooks import Backward, BatchSize, Plugin
from harness.parallel import guesses
from harness.parallel.data.loaders import Sharding
from harness.parallel.data.same_batches import SameBatchCheck
from harness.parallel.default_group import DefaultGroup
from harness.parallel.deferred import DeferredChecks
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


class DataParallel(Plugin):
    """Owns the other parts of parallel/. On one rank it only seeds, and opens the default group on demand."""

    def __init__(self, context: RankContext, command: list[str]) -> None:
        self._context, self._config, self._loop = context, context.config, context.loop
        self._mode = mode = Mode(context.config.rank.world_size, context.loop.plugins)
        self._source = guesses.Source(context.config, command)
        self._devices = Devices(context, mode, self._source)
        backends = BackendChoice(context, self._devices)
        self._peers, self._group, self._models = Peers(context), PrivateGroup(context, backends), Models()
        self.default_group = DefaultGroup(context, mode, self._devices, backends)
        self.rank_zero = RankZero(context, mode, self._peers, self._source)
        self._seeds = Seeds(context, mode, self._peers, self.default_group)
        self._sharding = Sharding(context, mode, self._peers, self._models, self._seeds)
        checks = DeferredChecks(self._group)
        self._weights = WeightSync(mode, self._peers, self._models, self._group, checks)
        self._same_batches = SameBatchCheck(context, self._group, self._seeds, checks)
        self._graphs = graphs.AveragingGraphs(self._replay)
        self._backwards = 0
        # For each optimizer, the count of backward passes at its last step.
        self._stepped_at: dict[int, int] = {}
        self._has_announced = False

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
        self._seeds.install()
        self._context.resumable["seeds"] = self._seeds

    def finish(self, succeeded: bool) -> None:
        """After the script has ended. Raises Refusal if the ranks' weights differ."""
        self._peers.stop()
        self.default_group.finish(succeeded)
        try:
            if succeeded and self._mode.averages:
                self._weights.finish()
                self._same_batches.finish()
        finally:
            self._graphs.release()
            self._group.close(is_orderly=succeeded and self._mode.averages)

    def is_data_parallel(self) -> bool:
        return self._mode.averages

    def after_optimizer_init(self, optimizer: Optimizer) -> None:
        self._models.add(optimizer)
        if self._mode.averages:
            self._weights.broadcast_initial(optimizer)

    def run_backward(self, backward: Backward, run: Callable[..., None], keeps_graph: bool) -> bool:
        # A GPU's generator cannot be seeded during a capture.
        if not (is_captured := graphs.is_capturing()):
            self._seeds.before_backward()
        if not self._mode.averages:
            return False
        loss, weight = backward.loss, backward.weight
        has_parameters = self._weights.before_backward(backward.outputs)
        if loss is None or weight == 1:
            run()
        else:
            run(torch.full_like(loss, weight))
        if has_parameters:
            self._backwards += 1
            own = None if loss is None else loss.detach() if weight == 1 else loss.detach() * weight
            mean = self._loop.waits.timed(self._weights.after_backward, own)
            # The script then prints what one process would, and `if loss < x: break` goes the same way on
            # each rank. A graph that is kept may need the value as it was.
            if loss is not None and not keeps_graph:
                loss.data.copy_(mean)
        if is_captured:
            self._graphs.note_captured_round()
            self._same_batches.note_capture(backward)
        else:
            self._same_batches.check(backward)
        return True

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._mode.averages:
            return None
        # One that was unpickled or copied has never passed through __init__.
        if not self._models.knows(optimizer):
            self._models.add(optimizer)
            self._weights.average_assigned()
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            if self._stepped_at.get(id(optimizer), 0) == self._backwards:
                self._average_assigned()
            if graphs.is_capturing():
                self._weights.prepare_for_replays()
        elif isinstance(optimizer, torch.optim.LBFGS):
            # Its line search decides by the loss, and must decide the same on all ranks.
            return (optimizer,), {"closure": lambda: self._mean(closure())}
        return None

    def after_step(self, optimizer: Optimizer) -> None:
        self._stepped_at[id(optimizer)] = self._backwards

    def after_step_record(self, samples: int | None, batches: list[BatchSize]) -> None:
        """After the first step, tell the user what was changed."""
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
        notify(f"data-parallel on {ranks} ranks: {', '.join([*changes, 'torch.save by rank 0'])}. {batch}")
        self._devices.after_first_step(self._group.gpus)

    def _average_assigned(self) -> None:
        if graphs.is_capturing():
            self._graphs.note_captured_round()
        else:
            self._seeds.before_backward()
        self._weights.average_assigned()

    def _replay(self, run: Callable[[], None]) -> None:
        self._backwards += 1
        self._weights.replay(run)
        self._same_batches.check_replay()

    def _ddp_init(self, original: Function, *args: Any, **kwargs: Any) -> None:
        self._mode.stop_averaging()
        original(*args, **kwargs)

    def _mean(self, loss: Any) -> Any:
        is_tensor = isinstance(loss, Tensor)
        mean = self._group.all_gather([float(loss.detach() if is_tensor else loss)]).mean().item()
        return torch.full_like(loss, mean) if is_tensor else mean
