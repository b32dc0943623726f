"""What the names in many programs' logs mean. A word of one framework belongs in `formats.py`."""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from parsers import names
from parsers.events import Floats

# Bounds the memory of one file. The per-layer statistics of a large model stay below it.
MAX_METRICS = 2000
TOO_MANY_METRICS = f"has more than {MAX_METRICS:,} metrics; the further ones are left out"

BYTES_IN = {"b": 1.0, "bytes": 1.0} | {
    letter + ending: float(base**power)
    for power, letter in enumerate("kmgt", 1)
    for ending, base in (("", 1000), ("b", 1000), ("ib", 1024), ("i", 1024))
}
SECONDS_IN = {"us": 1e-6, "ms": 1e-3, "msec": 1e-3} | dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0)

# Priorities of a loss's names, by how likely each is to be the loss that is minimised. For example:
# `loss`, `lm_loss`, `aux_loss`, `mse`.
TOTAL_LOSS, MAIN_LOSS, COMPONENT_LOSS, IMPLIED_LOSS = 4, 3, 2, 1
# The priority of a meaning that a format or a pattern states, which beats every guess.
STATED = 9

COUNTER_WORDS = r"step|iteration|iter|epoch"
EVAL_WORDS = r"val|valid|validation|validating|validate|eval|evaluation|evaluating|evaluate|test|testing|dev"
_EVAL = re.compile(rf"(?<![a-z])(?:{EVAL_WORDS}|heldout|held_out|holdout)(?:loss|(?![a-z]))|^[vV]_?loss")
_REWARD = re.compile(r"reward|(?<![a-z])rew(?![a-z])|return(?:_mean)?$")
_ACCURACY = re.compile(
    r"(?<![a-z])(?:acc|accuracy|f1|auc|bleu|rouge\w*|m?iou|dice|psnr|ssim|fid|[wc]er|ppl|perplexity|score"
    r"|success|win_?rate|precision@\d+|recall|rmse|mae)(?![a-z])"
)
_LOSS = re.compile(r"(?<![gf])loss(?:es|[dg])?(?![a-z])|^[gf]loss$")
_IMPLIED_LOSS = re.compile(r"(?:^|[_/.])(?:nll|xent|ce|mse|cost|[a-z]*cross_?entropy)$")
_NOT_A_LOSS = re.compile(
    r"(?<![a-z])(?:scal(?:e|er|ing)|weights?|coeff?|coefficient|factor|lambda|alpha|beta|type|fn|func"
    r"|packets?|pkt|stop|path|profit|insertion|signal|power|heat|best|min|lowest|max|std|var|time"
    r"|count|ratio|rate|threshold|patience|num|prev|previous|delta|diff|change|grad|improvement|w|target)(?![a-z])"
)
# Words in a loss's name that say nothing of which loss it is.
_FILLER = re.compile(
    r"(?:train|total)?loss|losses|train|training|trn|tr|(?:mini)?batch|step|iter|current|curr?|reduced"
    r"|metrics|global|total|the|is|value"
)
_AVERAGED = {"avg", "average", "mean", "running", "smooth", "smoothed", "ema", "epoch"}
_MAIN = {"lm", "ce", "crossentropyloss", "crossentropy", "nll", "mlm", "pg", "policy", "actor"}

_PER_SECOND = r"(?:/|per|_)_?s(?:ec|econd|ecs)?(?![a-z])"
# Whose rate it is may stand inside its name, as in `tokens_per_gpu_per_sec`.
_SCOPE = r"_?(?:(?:(?:/|per_?)?(?:gpu|device|rank)|global|total|local)_?)?"
_TOKEN_RATE = re.compile(
    rf"(?:tok(?:en)?s?|words){_SCOPE}{_PER_SECOND}|(?<![a-z])(?:tps|wps|tgs)(?![a-z])"
    rf"|tok(?:en)?s?_throughput|tokens/train_{_PER_SECOND}"
)
_SAMPLE_RATE = re.compile(rf"(?:samples?|examples?|images?|imgs?|seqs?){_SCOPE}{_PER_SECOND}|(?<![a-z])ips$")
_PER_DEVICE = re.compile(r"gpu|device|rank|chip|tgs|local")
_NOT_THE_RATE = re.compile(r"prompt|generat|prefill|decode|infer|max|peak|effective|trainable")
_STEP_TIME = re.compile(
    r"(?:train[_/]|perf/|timing/)?(?:dt|(?:step|iter|iteration|batch)_?(?:time|timing|duration)"
    r"|(?:elapsed_)?time(?:_per_|/)(?:step|iter|iteration))(?:_in)?"
)
_STEP_RATE = re.compile(rf"(?:train_)?(?:it|iters?|steps?|batch(?:es)?){_PER_SECOND}")
_TIME_PER_STEP = re.compile(r"(us|ms|s|sec|secs)(?:/|_per_)(?:it|iter|step|batch)")
_MEMORY = re.compile(
    r"vram|mem(?:ory)?(?![a-z])|mem(?:ory)?(?:alloc|used|usage|reserved)|^(?:max_)?allocated$"
)
_NOT_VRAM = re.compile(
    r"cpu|host|(?<!v)ram|rss|free|avail|total|capacity|disk|swap|sys|virtual|cache|limit"
    r"|per_|inactive|model|param|util|bandwidth|shared|pct|percent"
)
_LEARNING_RATE = re.compile(
    r"(?:(?:train|current|cur|optim|optimizer|actor|last)[_/])?(?:lr|learning_?rate)(?:-\w+(?:/group0)?|/pg0|_group_0)?"
)
_GRAD_NORM = re.compile(
    r"(?:(?:train|training|optim|optimizer|actor|policy|total|global)[_/]){0,2}"
    r"(?:(?:grad(?:ient)?s?[_/-]?|g_?)?norm|grdn)"
)

# Each English word fits in the bytes of the Chinese one, so that a line's numbers keep their places.
_CHINESE = {
    "损失值": "loss",
    "损失": "loss",
    "训练集": "train",
    "训练": "train",
    "验证集": "valid",
    "验证": "valid",
    "测试集": "test",
    "测试": "test",
    "学习率": "lr",
    "轮次": "epoch",
    "步数": "step",
    "迭代": "iter",
    "批次": "batch",
    "平均": "avg",
    "最佳": "best",
    "训练次数": "step",
}
_ENGLISH = {word.encode().decode("latin-1"): english for word, english in _CHINESE.items()}
_IN_CHINESE = re.compile("|".join(sorted(_ENGLISH, key=len, reverse=True)))


class Meaning(NamedTuple):
    """The reading that a printed number gives."""

    name: str
    scale: float = 1.0
    # The number is steps a second, and the reading its reciprocal.
    inverse: bool = False
    # Of several numbers with the same meaning, the one with the highest priority keeps it.
    priority: int = 0
    # It is printed with a percent sign, and is kept as printed.
    in_percent: bool = False

    def convert(self, values: Floats) -> None:
        """Turn printed numbers into readings, in place."""
        if self.scale != 1 or self.inverse:
            with np.errstate(all="ignore"):
                values[:] = 1 / (values * self.scale) if self.inverse else values * self.scale


@lru_cache(maxsize=8192)
def key_of(name: str) -> str:
    """A printed name in one spelling: lower case, with underscores between its words."""
    return re.sub(r"\.?[^a-z0-9/@.%+-]+", "_", name.lower()).strip("_./-")


def in_english(line: str) -> str:
    """A line of one character for each byte, with the usual Chinese words of a training log translated."""
    return _IN_CHINESE.sub(lambda found: f"{_ENGLISH[found[0]]} ".rjust(len(found[0])), line)


def is_reward(key: str) -> bool:
    return bool(_REWARD.search(key))


def is_accuracy(key: str) -> bool:
    """Or a like measure of a model. `grad_acc` and `acc_steps` are about accumulation."""
    return bool(_ACCURACY.search(key)) and not re.search("grad|step|batch|target", key)


def is_evaluation(key: str) -> bool:
    return bool(_EVAL.search(key))


def plain_name(key: str) -> str:
    """The name of a metric without a meaning, changed if it would collide with one in `names`."""
    if key == names.LOSS:
        return "other_loss"
    return f"printed_{key}" if key in names.ALL else key


@lru_cache(maxsize=8192)
def meaning_of(key: str, unit: str = "") -> Meaning:
    """What a number means, by its name (see `key_of`) and its unit in lower case."""
    stem, _, ending = key.rpartition("_")
    if not unit and stem and (ending in SECONDS_IN or (len(ending) > 1 and ending in BYTES_IN)):
        known = _measure(stem, ending)
        if known and not stem.endswith("per"):
            return known
    if priority := _loss_priority(key, unit):
        if is_evaluation(key):
            return Meaning(names.EVAL_LOSS, priority=_evaluation_priority(key, priority))
        return Meaning(names.LOSS, priority=priority)
    return (None if is_evaluation(key) else _measure(key, unit)) or Meaning(plain_name(key))


def as_eval_loss(loss: Meaning, phase: str) -> Meaning:
    """The meaning of a loss that stands after a word such as `val`."""
    priority = TOTAL_LOSS if loss.priority == MAIN_LOSS else loss.priority
    return Meaning(names.EVAL_LOSS, priority=_evaluation_priority(phase, priority))


def _evaluation_priority(context: str, loss_priority: int) -> int:
    """Validation goes before test, which a log that has both prints once at the end."""
    return 2 * loss_priority + ("test" not in context)


def _loss_priority(key: str, unit: str) -> int:
    if unit or _NOT_A_LOSS.search(key):
        return 0
    if not _LOSS.search(key):
        return IMPLIED_LOSS if _IMPLIED_LOSS.search(key) else 0
    parts = re.findall(r"[a-z]+|\d+", _EVAL.sub("", key).replace("cross_entropy", "ce"))
    words = {part for part in parts if not _FILLER.fullmatch(part)}
    if not words or (words <= _AVERAGED and is_evaluation(key)):
        return TOTAL_LOSS
    return MAIN_LOSS if words <= _AVERAGED | _MAIN else COMPONENT_LOSS


def _measure(key: str, unit: str) -> Meaning | None:
    if unit == "%":
        return None
    both = f"{key}_{unit}" if unit else key
    for pattern, whole, device in (
        (_TOKEN_RATE, names.TOKENS_PER_S, names.TOKENS_PER_S_PER_DEVICE),
        (_SAMPLE_RATE, names.SAMPLES_PER_S, names.SAMPLES_PER_S_PER_DEVICE),
    ):
        if (rate := pattern.search(both)) and not _NOT_THE_RATE.search(both):
            thousands = re.search(r"(?<![a-z])k_?$", both[: rate.start()])
            name = device if _PER_DEVICE.search(both) else whole
            priority = 2 * bool(re.search("global|total", key)) + (not re.search("avg|average|mean", key))
            return Meaning(name, 1e3 if thousands else 1.0, priority=priority)
    if per_step := _TIME_PER_STEP.fullmatch(unit or key):
        return None if "data" in key else Meaning(names.STEP_S, SECONDS_IN[per_step[1]], priority=1)
    if _STEP_RATE.fullmatch(unit or key):
        return Meaning(names.STEP_S, inverse=True)
    # A bare "time" in seconds is as often the time since the start.
    if unit in SECONDS_IN and (_STEP_TIME.fullmatch(key) or (key in ("time", "ms") and unit == "ms")):
        return Meaning(names.STEP_S, SECONDS_IN[unit], priority=2 if len(key) > 4 else 1)
    if unit in BYTES_IN and _MEMORY.search(key) and not _NOT_VRAM.search(key):
        priority = 3 - 2 * ("reserved" in key) - bool(re.search("max|peak|active", key))
        return Meaning(names.VRAM_BYTES, BYTES_IN[unit], priority=priority)
    if _LEARNING_RATE.fullmatch(key):
        return Meaning(names.LR)
    if _GRAD_NORM.fullmatch(key):
        return Meaning(names.GRAD_NORM, priority=key != "norm")
    return None
