"""What a metric's name says: whether it is a reward, which way is better, and which logged name it means."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, TypeAlias

from parsers import names
from parsers.vocabulary import is_evaluation, key_of

Goal: TypeAlias = Literal["min", "max"]

_REWARD = {"reward", "rewards", "rew"}
_RETURN = {"return", "returns"}
_EPISODE = {"episode", "episodes", "episodic", "ep"}
# These leave a reward a reward, as in `charts/episodic_return` and `critic/rewards/mean`.
_NEUTRAL = {"mean", "avg", "average", "total", "train", "training", "charts", "rollout", "critic", "env"}
# With one of these, a name describes how a quantity is spread or made, and not how good the model is.
_NO_MEASURE = {
    *("std", "stddev", "stdev", "var", "variance", "frac", "zero", "len", "length", "num", "count"),
    *("scale", "coef", "weight", "time", "timing", "code", "norm", "clip", "threshold", "penalty"),
}
# A preference model's rewards for chosen and rejected answers both fall in a healthy run.
_NO_REWARD = {"min", "max", "best", "non", "chosen", "rejected", "margin", "margins", "accuracies", "loss"}
_LOWER = re.compile(r"loss(?:es)?|nll|ce|ppl|perplexity|err|errors?|[wc]er|r?mse|map?e|fid|bp[bcd]")
_HIGHER = re.compile(
    r"acc\d*|accuracy|accuracies|top\d|f1|auc|auroc|m?ap\d*|m?iou|dice|precision|recall|(?:sacre)?bleu\d?"
    r"|rouge\w*|meteor|chrf|psnr|ssim|scores?|success|win|pass|em|match|ndcg|mrr|r2|mcc|correlation|mfu"
    r"|rewards?|rew|returns?|margins?|throughput"
)


def reward_among(logged: Sequence[str]) -> str | None:
    """The one that sums up training, before the parts that it is made of and an evaluation's."""
    ranked = {name: rank for name in logged if (rank := _rank_as_reward(name))}
    return min(ranked, key=ranked.__getitem__, default=None)


@lru_cache(maxsize=4096)
def goal_of(name: str) -> Goal | None:
    """None where the name does not say, as for `entropy` or `reward_std`."""
    words = _words(name)
    if name in names.RATES:
        return "max"
    if _NO_MEASURE.intersection(words) or {"chosen", "rejected"}.intersection(words):
        return None
    # An error is one whatever it is the error of, as in `reward_loss` and `top1_error`.
    if any(map(_LOWER.fullmatch, words)):
        return "min"
    return "max" if any(map(_HIGHER.fullmatch, words)) else None


def meant_by(typed: str, logged: Sequence[str]) -> list[str]:
    """The logged names that a user may mean. Parsers change a name's case, separators and `train/` prefix."""
    if typed in logged:
        return [typed]
    from parsers.tensorboard.tags import meaning_of_tag

    words, meaning = _without_train(typed), meaning_of_tag(typed)
    same = [name for name in logged if _without_train(name) == words]
    renamed = [name for name in logged if meaning and name == meaning.name]
    # The last part alone, as `episodic_return` for `charts/episodic_return`.
    parts = [name for name in logged if "/" in name and _words(name.rpartition("/")[2]) == _words(typed)]
    return same or renamed or parts


@lru_cache(maxsize=4096)
def _rank_as_reward(name: str) -> tuple[bool, int, bool, bool] | None:
    """Lower is preferred. None for a name that is no reward."""
    words = set(_words(name))
    if not words & (_REWARD | _RETURN) or words & (_NO_MEASURE | _NO_REWARD) or goal_of(name) != "max":
        return None
    others = words - _REWARD - _RETURN - _EPISODE - _NEUTRAL
    return is_evaluation(key_of(name)), len(others), not words & _EPISODE, not words & _REWARD


def _without_train(name: str) -> list[str]:
    return [word for word in _words(name) if word not in ("train", "training")]


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower())
