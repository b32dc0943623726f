"""Finds the settings in which runs differ, and writes them short."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from parsers.settings.values import scalar

# These say where and when a run was made, or which process printed them, and not how it trained.
_BOOKKEEPING = re.compile(
    r"(?:^|[._/-])(?:(?:out(?:put)?s?|log(?:ging|s)?|save|work|run|exp|results?|ckpt|checkpoints?|cache|tb|root"
    r"|tensorboard|wandb)_?(?:dir|path|folder|file|root)|(?:run|exp|experiment|job|trial|task|wandb|hub_model)"
    r"_?(?:name|id|num)|timestamp|date|(?:start_)?time|uuid|pid|(?:host|node)_?name|host|port|master_addr"
    r"|(?:local|global|node)_rank|process_index|dist_url|report_to|gpu(?:_ids?)?)$"
    r"|^(?:name|id|out|output|save|tag|version|rank|device)$|^(?:wandb|slurm|hydra|logger)[._]",
    re.IGNORECASE,
)
_DATED = re.compile(r"20\d\d-?[01]\d-?[0-3]\d[T_ /-]?\d\d[:-]?\d\d|[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d")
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
    every = dict.fromkeys(chain.from_iterable(known))
    # A quick first cut, since a Trainer has 150 settings and a sweep may have 500 runs.
    names = [name for name in every if any(each.get(name, ...) != known[0].get(name, ...) for each in known)]
    texts = {name: [as_text(each[name]) if name in each else None for each in known] for name in names}
    changed = [name for name in names if len(set(texts[name]) - {None}) > 1]
    real = [name for name in changed if not _is_bookkeeping(name, texts[name])]
    # A run that died early lacks many settings. So a missing one counts only if it tells runs apart.
    for name in (name for name in names if None in texts[name] and not _is_bookkeeping(name, texts[name])):
        if _count_kinds([*real, name], texts) > _count_kinds(real, texts):
            real.append(name)
    return sorted(real or changed, key=_importance)


def are_bookkeeping(names: Sequence[str], runs: Sequence[Mapping[str, Any]]) -> bool:
    return all(_is_bookkeeping(name, [as_text(each.get(name)) for each in runs]) for name in names)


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


def from_command_line(argv: Sequence[str]) -> dict[str, Any]:
    """For a run that has logged no settings."""
    settings: dict[str, Any] = {"script": argv[0]} if argv else {}
    flag, position = None, 0
    for word in argv[1:]:
        is_flag = bool(re.match(r"--?[A-Za-z]", word))
        if assignment := re.fullmatch(r"[-+]*([\w./-]+)=(.*)", word):
            settings[assignment[1]], flag = scalar(assignment[2]), None
        elif is_flag:
            settings[flag := word.lstrip("-")] = True
        elif flag:
            settings[flag] = scalar(word) if settings[flag] is True else f"{settings[flag]} {word}"
        else:
            settings[f"arg{(position := position + 1)}"] = scalar(word)
    return settings


def _importance(name: str) -> int:
    short = _SHORT_NAMES.get(_leaf(name), _leaf(name))
    return _FIRST.index(short) if short in _FIRST else len(_FIRST) + short.endswith("seed")


def _is_bookkeeping(name: str, texts: Sequence[str | None]) -> bool:
    return bool(_BOOKKEEPING.search(name)) or any(_DATED.search(text or "") for text in texts)


def _count_kinds(names: list[str], texts: dict[str, list[str | None]]) -> int:
    return len(set(zip(*(texts[name] for name in names), strict=True))) or 1


def _leaf(name: str) -> str:
    """`model.name` and `optim._target_` say what the model and the optimizer are."""
    parts = name.replace("-", "_").split(".")
    return parts[-2] if len(parts) > 1 and parts[-1] in ("name", "type", "_target_") else parts[-1]
