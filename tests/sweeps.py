"""Writes a sweep of printed logs, with a run of each kind that a leaderboard must tell apart."""

from itertools import cycle, product

OOM = "Traceback (most recent call last):\ntorch.OutOfMemoryError: CUDA out of memory.\n"
# Each gives the loss and the evaluation at a step. The faulty runs have the best evaluations.
KINDS = {
    "best": lambda step: (3 - step / 100, 3 - step / 100),
    "second": lambda step: (3 - step / 100, 3.1 - step / 100),
    "overfit": lambda step: (3 - step / 40, 2.2 + abs(step - 40) / 100),
    "short": lambda step: (3 - step / 100, 3 - step / 100),
    "failed": lambda step: (3 - step / 100, 1.0),
    "nan": lambda step: (3 - step / 100 if step < 70 else float("nan"), 1.0),
    "blown up": lambda step: (3 - step / 100 if step < 70 else step, 1.0),
    "no eval": lambda step: (3 - step / 100, None),
}


def write_sweep(folder, rates=(1e-4, 3e-4, 1e-3, 3e-3), sizes=(16, 32)):
    folder.mkdir()
    for number, ((rate, size), kind) in enumerate(zip(product(rates, sizes), cycle(KINDS))):
        text = f"Namespace(batch_size={size}, learning_rate={rate}, seed=0, output_dir='out/{number}')\n"
        for step in range(1, 41 if kind in ("short", "failed") else 101):
            loss, evaluation = KINDS[kind](step)
            text += f"step {step}/100 loss {loss:.4f}\n"
            text += f"step {step} val loss {evaluation:.4f}\n" if evaluation and step % 20 == 0 else ""
        name = f"a-long-name-that-all-the-runs-share-{chr(ord('a') + number)}-with-a-long-end.out"
        (folder / name).write_text(text + OOM * (kind == "failed"))
    return folder
