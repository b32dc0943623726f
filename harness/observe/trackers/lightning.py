"""Lightning's `self.log`, hyperparameters, loggers' names and total, under either of its package names.

`self.log` only gathers values, which Lightning then reduces over ranks and over the epoch. They are read
from the private `Trainer._results` when a batch or an epoch ends, so nothing is computed for the log.
"""

import math
import sys
from typing import Any

from torch import Tensor

from harness.observe.saved_files import log_checkpoint
from harness.observe.trackers.script_log import ScriptLog
from harness.patching import Function, around

DEFAULT_NAME = "lightning_logs"


def install(log: ScriptLog, package: Any) -> None:
    def module(name: str) -> Any:
        return sys.modules[f"{package.__name__}.{name}"]

    follower = FitFollower(log, (package.loggers.TensorBoardLogger, package.loggers.CSVLogger))
    connector = module("trainer.connectors.logger_connector.logger_connector")._LoggerConnector
    log.before("lightning", module("trainer.call"), "_call_setup_hook", follower.note_setup)
    log.after("lightning", module("loops.fit_loop")._FitLoop, "on_run_start", follower.note_fit)
    log.after("lightning", connector, "on_batch_end", follower.note_batch)
    log.after("lightning", connector, "on_epoch_end", follower.note_epoch)
    log.before("lightning", connector, "log_metrics", forwards=True)

    @around(package.plugins.TorchCheckpointIO, "save_checkpoint")
    def save(original: Function, io: Any, checkpoint: Any, path: Any, *rest: Any, **named: Any) -> None:
        """Its `torch.save` goes to memory, and so shows no path."""
        original(io, checkpoint, path, *rest, **named)
        if "://" not in str(path):
            log_checkpoint(log.recorder, path, saved=checkpoint)

    def note_hyperparameters(_: Any, params: object = None, *rest: Any, **named: Any) -> None:
        log.add_config(params)

    for name in ("TensorBoardLogger", "CSVLogger", "WandbLogger", "MLFlowLogger"):
        logger = getattr(package.loggers, name)
        log.before("lightning", logger, "log_hyperparams", note_hyperparameters, forwards=True)


class FitFollower:
    """Reads a trainer as it runs."""

    def __init__(self, log: ScriptLog, folder_loggers: tuple[type[Any], ...]) -> None:
        self._log, self._folder_loggers = log, folder_loggers
        # Lightning keeps a value until the next replaces it. By the id of its metric, the last that was read.
        self._read: dict[tuple[int, bool], Tensor] = {}
        # Manual optimisation is irregular once a batch has made no step, or several.
        self._steps_before, self._is_irregular = 0, False

    def note_setup(self, trainer: Any) -> None:
        for source in (trainer.datamodule, trainer.lightning_module):
            if getattr(source, "_log_hyperparams", False):
                self._log.add_config(source.hparams_initial)
        for logger in trainer.loggers:
            if isinstance(logger, self._folder_loggers):
                version = logger._version if isinstance(logger._version, str) else None
                parts = [part for part in (logger.name, version) if part and part != DEFAULT_NAME]
                self._log.label.set("/".join(map(str, parts)), replaces=False)
            else:
                # W&B's and MLflow's `name` is the project's. Under spawn, the parent has opened the run.
                given = vars(logger)
                self._log.label.set(given.get("_wandb_init", {}).get("name") or given.get("_run_name"))

    def note_fit(self, loop: Any) -> None:
        if len(loop.trainer.optimizers) == 1:  # Its count is the sum of all optimizers' steps.
            self._log.resume_at(loop.trainer.global_step)
        self._steps_before, self._is_irregular = self._log.steps_seen, False

    def note_batch(self, connector: Any) -> None:
        trainer = connector.trainer
        if not trainer.training:
            self._note_results(trainer, on_step=True)
        elif not (trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate()):
            self._note_results(trainer, on_step=True)
            self._log.set_steps_left(self._steps_left(trainer))

    def note_epoch(self, connector: Any) -> None:
        self._note_results(connector.trainer, on_step=False)

    def _note_results(self, trainer: Any, on_step: bool) -> None:
        values = {}
        for metric in trainer._results.values():
            meta, value = metric.meta, metric._forward_cache if on_step else metric._computed
            # An evaluation's batches all fall on one step, for which its epoch's value stands.
            is_wanted = meta.on_step and (trainer.training or not meta.on_epoch) if on_step else meta.on_epoch
            if is_wanted and isinstance(value, Tensor) and value is not self._read.get((id(metric), on_step)):
                self._read[id(metric), on_step] = value
                has_suffix = meta.add_dataloader_idx and meta.dataloader_idx is not None
                values[meta.forked_name(on_step) + f"/dataloader_idx_{meta.dataloader_idx}" * has_suffix] = (
                    value
                )
        if not trainer.sanity_checking:
            self._log.add_metrics("lightning", values)

    def _steps_left(self, trainer: Any) -> int | None:
        """Not from `estimated_stepping_batches`, which may set up loaders."""
        steps, self._steps_before = self._log.steps_seen - self._steps_before, self._log.steps_seen
        by_steps = math.inf if trainer.max_steps == -1 else trainer.max_steps - trainer.global_step
        if not trainer.lightning_module.automatic_optimization:
            # The script decides when to step, and `max_steps` counts every optimizer's steps.
            self._is_irregular |= steps != 1 or (by_steps < math.inf and len(trainer.optimizers) > 1)
        by_epochs, batches = math.inf, trainer.num_training_batches
        if trainer.max_epochs not in (None, -1) and batches < math.inf:
            accumulated = trainer.accumulate_grad_batches
            done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
            later_epochs = trainer.max_epochs - trainer.current_epoch - 1
            by_epochs = math.ceil((batches - done) / accumulated) + later_epochs * math.ceil(
                batches / accumulated
            )
        left = min(by_steps, by_epochs)
        return None if self._is_irregular or left == math.inf else max(int(left), 0)
