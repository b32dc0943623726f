"""Made-up text logs of each kind. A function gives what a job prints at one step."""

import json
import random
import string
import textwrap
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import numpy as np

Printer = Callable[[int], str]

_random = random.Random(0)
# English with some code and numbers in it: Python's own help texts.
_WORDS = " ".join(topics.values()).split()
_TASKS = [
    f"acc_{first}{second}" for first in ("math", "code", "chat") for second in string.ascii_lowercase[:10]
]
_TOTAL = 9_000_000


def text_log(printer: Printer, size: int) -> bytes:
    """Whole steps, of at least this many bytes."""
    _random.seed(0)
    steps: list[bytes] = []
    while size > 0:
        steps.append(printer(len(steps) + 1).encode())
        size -= len(steps[-1])
    return b"".join(steps)


def _stamp(step: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(1_750_000_000 + step))


def _loss() -> float:
    return _random.uniform(2, 4)


def _english(words: int) -> str:
    """Runs of five words from random places, so that no line repeats."""
    starts = (_random.randrange(len(_WORDS) - 5) for _ in range(words // 5))
    return " ".join(word for start in starts for word in _WORDS[start : start + 5])


def _bar(step: int) -> str:
    clock = f"{step // 120 % 60:02}:{step // 2 % 60:02}"
    return f"{step * 100 // _TOTAL:3}%|█▍        | {step}/{_TOTAL} [{clock}<9:{clock}, {_loss():5.2f}it/s"


def picotron(step: int) -> str:
    rate = _random.uniform(30, 40)
    return (
        f"[rank 0] Step: {step:<5d} | Loss: {_loss():6.4f} | Global batch size:   1.02K"
        f" | Tokens/s: {rate:6.2f}K | Tokens/s/GPU: {rate / 2:6.2f}K | Tokens: {step / 1000:6.2f}M"
        " | MFU: 41.20% | Memory usage:  12.50GB\n"
    )


def megatron(step: int) -> str:
    return (
        f" [{_stamp(step)}] iteration {step:8d}/ {_TOTAL} | consumed samples: {step * 256:12d}"
        f" | elapsed time per iteration (ms): {_random.uniform(900, 1100):.1f} | learning rate: 3.000000E-04"
        f" | global batch size:   256 | lm loss: {_loss():.6E} | loss scale: 1.0"
        f" | grad norm: {_random.random():.3f} | number of skipped iterations:   0"
        " | number of nan iterations:   0 |\n"
    )


def composer(step: int) -> str:
    keys = ["loss/train/total", "metrics/train/LanguagePerplexity", "time/total", "lr-AdamW/group0"]
    keys += [
        f"throughput/{of}{what}_per_sec"
        for of in ("", "device/")
        for what in ("batches", "samples", "tokens")
    ]
    keys += [
        f"memory/{when}_{what}_mem" for when in ("current", "peak") for what in ("allocated", "reserved")
    ]
    return f"[batch={step}/{_TOTAL}]:\n" + "".join(f"\t Train {key}: {_loss():.4f}\n" for key in keys)


def logged(step: int) -> str:
    return (
        f"{_stamp(step)},123 INFO epoch {step // 5000} step {step} | loss={_loss():.4f}"
        f" lr={_random.random() / 1000:.2e} acc={_random.random():.3f}"
        f" | {_random.randrange(9000, 11000)} tok/s\n"
    )


def json_lines(step: int) -> str:
    values = {name: _random.random() for name in ("loss", "lr", "grad_norm", "acc")}
    return json.dumps({"step": step, **values}) + "\n"


def csv(step: int) -> str:
    header = "epoch,step,train_loss,lr,grad_norm,val_loss\n" * (step == 1)
    evaluation = f"{step // 5000},{step},,,,{_loss()!r}\n" * (step % 100 == 0)
    return f"{header}{step // 5000},{step},{_loss()!r},{_loss() / 1000!r},{_loss()!r},\n{evaluation}"


def terse(step: int) -> str:
    return f"iter {step}: loss {_loss():.4f}, time {_random.uniform(40, 60):.2f}ms\n"


def eight_ranks(step: int) -> str:
    return "".join(
        f"[default{rank}]:{_stamp(step)} step {step}/{_TOTAL} | loss {_loss():.4f} | lr 3.00e-04"
        f" | {_random.randrange(9000, 11000)} tok/s\n"
        for rank in _random.sample(range(8), 8)
    )


def tqdm(step: int) -> str:
    return f"\rEpoch 0: {_bar(step)}, loss={_loss():.3g}, lr=0.0003]"


def trainer(step: int) -> str:
    """The bar at each step, and a dict at every tenth, for which tqdm clears the bar and draws it again."""
    bar = f"\r{_bar(step)}]"
    values = {"loss": round(_loss(), 4), "grad_norm": _loss(), "learning_rate": _loss() / 1e5}
    return bar if step % 10 else f"{bar}\r{' ' * 70}\r{values | {'epoch': round(step / 5e4, 2)}}\n{bar}"


def amid_nccl(step: int) -> str:
    address, bus = _random.getrandbits(47), _random.getrandbits(20)
    noise = f"node01:4242:4311 [3] NCCL INFO comm {address:#x} rank 3 nranks 8 cudaDev 3 busId {bus:x}\n"
    return noise if step % 8 else terse(step)


def long_samples(step: int) -> str:
    return terse(step) + "".join(f"completion: {_english(80)}\n" for _ in range(2))


def short_samples(step: int) -> str:
    return terse(step) + f"Prompt: {_english(15)}\n" + prose(step)


def json_samples(step: int) -> str:
    return json.dumps({"step": step, "loss": _loss(), "completion": _english(80), "reward": _loss()}) + "\n"


def prose(step: int) -> str:
    return textwrap.fill(_english(60), 100) + "\n\n"


def _floats() -> str:
    """As torch, NumPy or Python prints them."""
    values = [_random.gauss(0, 5) for _ in range(8)]
    as_torch = f"tensor([{', '.join(f'{value:7.4f}' for value in values)}], device='cuda:0')"
    return _random.choice([as_torch, np.array2string(np.array(values), 200), str(values)])


def amid_tensors(step: int) -> str:
    return f"{terse(step)}{_random.choice(['', 'logits: '])}{_floats()}\n"


def with_tensors(step: int) -> str:
    return f"{terse(step).rstrip()}, gates {_floats()}\n"


def pairs_noise(step: int) -> str:
    """Names that never come again, with whole numbers and decimals."""
    names = ("".join(_random.choices(string.ascii_lowercase, k=_random.randint(3, 9))) for _ in range(6))
    values = (round(_random.uniform(0, 1000), _random.choice([None, 1, 3])) for _ in range(6))
    return " ".join(f"{name}={value}" for name, value in zip(names, values, strict=True)) + "\n"


def amid_pairs(step: int) -> str:
    return terse(step) + "".join(pairs_noise(step) for _ in range(7))


def _tasks(count: int) -> dict[str, float]:
    chosen = sorted(_random.sample(_TASKS, count))
    return {"loss": round(_loss(), 4), **{name: round(_random.random(), 4) for name in chosen}}


def tasks_as_json(step: int, count: int) -> str:
    """Some of 30 metrics, as in training on many tasks."""
    return json.dumps({"step": step, **_tasks(count)}) + "\n"


def tasks_as_csv(step: int) -> str:
    values = _tasks(8)
    header = f"step,loss,{','.join(_TASKS)}\n" * (step == 1)
    return f"{header}{step},{','.join(str(values.get(name, '')) for name in ['loss', *_TASKS])}\n"


def tasks_as_pairs(step: int, count: int) -> str:
    pairs = (f"{name}={value:.4f}" for name, value in _tasks(count).items())
    return f"step={step} {' '.join(pairs)}\n"
