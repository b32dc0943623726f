"""Tells which of a script's own names is its evaluation loss."""

from collections.abc import Set

from parsers import names
from parsers.tensorboard.tags import meaning_of_tag


def name_among(logged: Set[str]) -> str | None:
    """A harness's log keeps a name such as `val/loss`, which the parsers of other formats would replace."""
    if names.EVAL_LOSS in logged:
        return names.EVAL_LOSS
    meanings = {name: meaning_of_tag(name) for name in sorted(logged - names.ALL)}
    found = {name: each.priority for name, each in meanings.items() if each and each.name == names.EVAL_LOSS}
    return max(found, key=found.__getitem__, default=None)
