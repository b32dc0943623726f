"""Patches each tool when the script imports it."""

import importlib.util
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType

from harness.imports import when_imported
from harness.observe import safetensors_saves
from harness.observe.recorder import Recorder
from harness.observe.trackers import script_log
from harness.patching import probe

# Each file here, and the modules that it patches. `PACKAGES` has the packages whose import leads to them.
TOOLS = {
    "accelerate": ["accelerate.accelerator"],
    "arguments": ["click.core", "fire.core", "hydra.core.hydra_config", "transformers.hf_argparser"],
    "lightning": ["lightning.pytorch", "pytorch_lightning"],
    "mlflow": ["mlflow.tracking.client"],
    "tensorboard": ["torch.utils.tensorboard.writer", "tensorboardX.writer"],
    "trainer": ["transformers.trainer_callback"],
    "wandb": ["wandb"],
}


def watch(recorder: Recorder, find_total: bool, awaited: set[str], first: str) -> ModuleSpec | None:
    """Takes over from the finder that has seen the first of the `awaited` packages, and answers for it."""

    def install(tool: str, module: ModuleType) -> None:
        file = importlib.import_module(f"{__package__}.{tool}")
        file.install(script_log.of(recorder, find_total), module)

    awaited.clear()
    when_imported({name: partial(probe(tool)(install), tool) for tool in TOOLS for name in TOOLS[tool]})
    when_imported({"safetensors.torch": partial(safetensors_saves.install, recorder)})
    return None if first in sys.modules else importlib.util.find_spec(first)
