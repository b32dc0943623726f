"""However a log arrives, a step at a time or all at once, its curves are the same."""

import json
import math
import random
import time

import numpy as np
import pytest

from dmon import catalog
from dmon.actions.status import strict
from dmon.catalog import Query
from tests import logs


@pytest.mark.parametrize("nulls", [False, True])
def test_curves_are_the_ranks_minimum_mean_and_maximum(tmp_path, nulls):
    noise, losses, lines = random.Random(0), {}, {}
    for rank in range(40):
        records = [logs.start(rank, 40)]
        # Most ranks agree on their steps. One logs few of them, and one ends early.
        for step in range(1, 900 if rank == 5 else 1200, 7 if rank == 0 else 1):
            loss = math.nan if (rank, step) == (3, 50) else noise.random()
            record = {"event": "step", "time": logs.T0 + step, "step": step, "loss": loss}
            if nulls and noise.random() < 0.01:
                record["loss"] = None
            else:
                losses.setdefault(step, []).append((loss, rank))
            records.append(record | ({"lr": 1} if step % 3 else {}))
        lines[tmp_path / f"rank{rank}.jsonl"] = [json.dumps(strict(record)) + "\n" for record in records]
    for path, text in lines.items():
        path.write_text(text[0])
    live = catalog.open_run(catalog.find(Query((tmp_path,))).runs[0], Query(()), "follow")
    for tick, piece in enumerate([slice(1, 2), slice(2, 5), slice(5, 1100), slice(1100, None)]):
        for path, text in lines.items():
            with path.open("a") as file:
                file.writelines(text[piece])
        live.run.refresh(time.time() + tick)
        live.snapshot(0)
    for curve in (live.snapshot(0).loss, logs.snapshot(tmp_path).loss):
        assert curve.step.tolist() == sorted(losses)
        values = [[loss for loss, _ in losses[step]] for step in sorted(losses)]
        for column, reduce in ((curve.low, np.min), (curve.mean, np.mean), (curve.high, np.max)):
            np.testing.assert_allclose(column, list(map(reduce, values)))
        assert curve.high_rank[50:].tolist() == [max(losses[step])[1] for step in sorted(losses)[50:]]
