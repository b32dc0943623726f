"""Finds the settings in which runs differ, and writes them short."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from dmon.masking import is_masked

# These say where and when a run was made, or which process printed them, and not how it trained.
_BOOKKEEPING = re.compile(
    r"""
    (?:^|[._/-])
    (?:(?:out(?:put)?s?|log(?:ging|s)?|save|work|run|exp|results?|ckpt|checkpoints?|cache|tb|root|tensorboard)
       [_-]?(?:dir|path|folder|file|root)
      |(?:run|exp|experiment|job|trial|host|node)[_-]?(?:name|id|num)
      |(?:task|hub_model)_id|timestamp|start_time|uuid|master_(?:addr|port)|(?:local|global|node)_rank
      |process_index|dist_url|report_to|resume(?:_from\w*)?)$
    |(?:^|\.)(?:date|time|pid|host|port|gpu(?:_ids?)?|device)$
    |^(?:name|id|out|output|save|tag|version)$
    |^(?:wandb|slurm|hydra|logger)[._]
    """,
    re.IGNORECASE | re.VERBOSE,
)
# A date with a time of day, or the Trainer's form of one.
_DATED = re.compile(
    r"(?<![\d.])20\d\d-?[01]\d-?[0-3]\d[T_ /-]?\d\d[:-]?\d\d|[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d"
)
# The field's usual short forms. These settings are also the first to be shown.
_SHORT_NAMES = {
    "learning_rate": "lr",
    "per_device_train_batch_size": "bs",
    "train_batch_size": "bs",
    "batch_size": "bs",
    "weight_decay": "wd",
    "gradient_accumulation_steps": "accum",
    "num_train_epochs": "epochs",
    "lr_scheduler_type": "schedule",
    "model_name_or_path": "model",
}
_FIRST = list(dict.fromkeys(_SHORT_NAMES.values()))


def differing(runs: Sequence[Mapping[str, Any]]) -> list[str]:
    """The names, the most telling first. Bookkeeping counts only where nothing else differs."""
    known = [settings for settings in runs if settings]
    changed, partial = [], []
    for name in dict.fromkeys(chain.from_iterable(known)):
        values = [each[name] for each in known if name in each]
        if any(map(is_masked, values)):
            continue
        # Unequal values may still be written alike, as 8 and "8" are.
        if values.count(values[0]) < len(values) and len(set(map(as_text, values))) > 1:
            changed.append(name)
        elif len(values) < len(known) and values[0] is not None:
            partial.append(name)
    real = [name for name in changed if not is_bookkeeping(name, known)]
    kinds = [tuple(as_text(each.get(name)) for name in real) for each in known]
    # A run that died early lacks many settings. So a missing one counts only if it tells runs apart.
    for name in partial:
        finer = [(*kind, str(name in each)) for kind, each in zip(kinds, known, strict=True)]
        if len(set(finer)) > len(set(kinds)) and not is_bookkeeping(name, known):
            real, kinds = [*real, name], finer
    return sorted(real or changed, key=_importance)


def is_bookkeeping(name: str, runs: Sequence[Mapping[str, Any]]) -> bool:
    values = (each[name] for each in runs if name in each)
    return bool(_BOOKKEEPING.search(name)) or all(_DATED.search(as_text(value)) for value in values)


def short_names(names: Sequence[str]) -> dict[str, str]:
    """`lr` for `optim.learning_rate`, unless two names would then be the same."""
    short = {name: _SHORT_NAMES.get(_leaf(name), _leaf(name)) for name in names}
    uses = Counter(short.values())
    return {name: each if uses[each] == 1 else name for name, each in short.items()}


def as_text(value: Any, digits: int = 12) -> str:
    """A small number as people write a learning rate: `3e-4`."""
    if not isinstance(value, float):
        return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
    if 0 < abs(value) < 0.01:
        return re.sub(r"\.?0*e-0?", "e-", f"{value:.{digits - 1}e}")
    return f"{value:.{digits if abs(value) < 1 else 12}g}"


def _importance(name: str) -> int:
    short = _SHORT_NAMES.get(_leaf(name), _leaf(name))
    return _FIRST.index(short) if short in _FIRST else len(_FIRST) + short.endswith("seed")


def _leaf(name: str) -> str:
    """`model.name` and `optim._target_` say what the model and the optimizer are."""
    parts = name.replace("-", "_").split(".")
    return parts[-2] if len(parts) > 1 and parts[-1] in ("name", "type", "_target_") else parts[-1]
