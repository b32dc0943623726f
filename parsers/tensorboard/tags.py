"""What a TensorBoard tag means, where its spelling or its framework's use differs from a printed name's."""

import re
from functools import lru_cache

from parsers import names
from parsers.formats import FORMATS, meaning_in_any_log
from parsers.vocabulary import BYTES_IN, EVAL_WORDS, MAIN_LOSS, STATED, Meaning, key_of, plain_name

# All patterns are for a whole tag, in the spelling of `key_of`.
_STATED = {
    # torchtitan. Its printed `memory` is the reserved peak too.
    r"throughput_tps|wps": Meaning(names.TOKENS_PER_S_PER_DEVICE, priority=STATED),
    r"memory/max_reserved_gib": Meaning(names.VRAM_BYTES, BYTES_IN["gib"], priority=STATED),
    r"time_metrics/end_to_end_s": Meaning(names.STEP_S, priority=STATED),
    r"time_metrics/data_loading_s": Meaning(names.DATA_S, priority=STATED),
    # Megatron, in seconds.
    r"(?:iteration-time/)?iteration-time": Meaning(names.STEP_S, priority=STATED),
    # DeepSpeed's engine. A loss that the script logs by step is preferred.
    r"train/samples/train_loss": Meaning(names.LOSS, priority=MAIN_LOSS - 1),
    r"train/samples/lr": Meaning(names.LR, priority=STATED),
}
_STATED_TAGS = [(re.compile(pattern), meaning) for pattern, meaning in _STATED.items()]
_SKIPPED = re.compile(
    "|".join(
        [
            *(tag for each in FORMATS for tag in each.skipped_tags),
            # Megatron-DeepSpeed's and Keras's copies of a series, against something other than the step.
            r".*_vs_(?:samples|tokens|gigaflos|iterations)(?:[/_].*)?|.*_x_(?:samples|tokens)",
        ]
    )
)
_PHASE = rf"(?<![a-z])(?:train|training|{EVAL_WORDS})(?![a-z])"
# The title of a chart of several phases, as in `training_vs_validation_loss` and `train/val_loss`.
_PHASES = re.compile(rf"{_PHASE}(?:[_/+-]+(?:(?:vs|versus|and)[_/-]+)?{_PHASE})+")
_PERPLEXITY = re.compile(r"(?<![a-z])(?:ppl|perplexity)(?![a-z])")


@lru_cache(maxsize=8192)
def meaning_of_tag(tag: str) -> Meaning | None:
    """None for a tag that is no reading."""
    key = key_of(tag)
    if _SKIPPED.fullmatch(key):
        return None
    if stated := next((meaning for pattern, meaning in _STATED_TAGS if pattern.fullmatch(key)), None):
        return stated
    # Under such a title, the series' own name says which phase it is.
    title, _, series = key.rpartition("/")
    if re.search(_PHASE, series) and _PHASES.search(title):
        key = key_of(f"{key_of(_PHASES.sub('', title))}/{series}")
    # TensorBoard groups tags by what precedes the slash, so `grad-norm/grad-norm` is one name.
    group, _, name = key.partition("/")
    spellings = () if _PERPLEXITY.search(key) else (key, (name if name == group else key).replace("-", "_"))
    known = (each for each in map(meaning_in_any_log, dict.fromkeys(spellings)) if each.name in names.ALL)
    meaning = next(known, Meaning(plain_name(key)))
    # The sum of its group's losses, whatever the group is called.
    is_sum = meaning.name == names.LOSS and key.endswith(("/total", "/total_loss"))
    return meaning._replace(priority=max(meaning.priority, MAIN_LOSS)) if is_sum else meaning


def counts_samples(tag: str) -> bool:
    """DeepSpeed's engine logs against the number of samples so far, and not against the step."""
    return tag.startswith("Train/Samples/")
