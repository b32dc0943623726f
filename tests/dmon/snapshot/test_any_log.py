"""Whatever a log holds, and in whatever order, judging it never crashes."""

import json
import math
import random
import time

import pytest

from dmon import catalog
from dmon.actions import status
from dmon.actions.export import readings
from dmon.model.timeline import LATEST, Timeline, moment_at_step
from parsers.failures.signatures import SIGNATURES
from tests.dmon.health.failure.test_root_cause import CASES, labelled, steps
from tests.logs import T0, append, record, start
from tui.commands.status import status_lines

NUMBERS = [0, 1, 1, 1, 2.5, -3, 1e308, math.nan, math.inf, None]
ERRORS = [None, {}, *({"type": "E", "message": each.sample, "traceback": each.sample} for each in SIGNATURES)]


def random_record(chance, rank, step, when):
    pick, attempt = chance.choice, chance.choice([None, 0, 1, 5])
    fields = {
        "step": {
            name: pick(NUMBERS) for name in ("loss", "tokens", "step_s", "wait_s", "data_s", "vram_bytes")
        },
        "metrics": {"metrics": {"eval_loss": 1.0}},
        "beat": {
            "stack": pick([None, "?"]),
            "moving": pick([None, True, False]),
            "out_bytes": pick([None, 9, -1]),
        },
        "gpu": {
            "index": 0,
            "used_bytes": pick(NUMBERS),
            "total_bytes": pick(NUMBERS),
            "throttle": pick([[], ["x"]]),
        },
        "info": {"total_steps": pick([0, 3, -1, 10**30]), "dp_rank": pick([0, 7])},
        "checkpoint": {"path": "c"},
        "checkpoint_failed": {"path": pick(["c", ""]), "error": pick([None, "full"])},
        "end": {
            "status": pick(["finished", "failed", "stopped"]),
            "error": pick(ERRORS),
            "signal": pick([None, "X", 15]),
        },
        "launch": {"v": 1, "host": "h", "pid": 1, "max_restarts": pick([0, 1])},
        "exit": {
            "rank": pick([0, 1, 9]),
            "exit_code": pick([None, 0, 1, 200]),
            "signal": pick([None, "SIGKILL", 99]),
        },
        "stall": {"rank": rank, "state": pick([None, "stopped"])},
        **{event: {} for event in ("hang", "signal", "restart")},
    }
    event = pick([*fields, "start", *["step"] * 25, *["beat"] * 5])
    if event == "start":
        return start(rank, pick([1, 3]), when, attempt=attempt, host=pick("ab"))
    return record(event, when, step=step, attempt=attempt, **fields[event])


def judge_throughout(folder, chance):
    open_runs = list(catalog.read_runs(catalog.Query((folder,), hang_after=chance.choice([None, 1]))))
    for opened in open_runs:
        timeline = Timeline.of(opened.run)
        places = (timeline.stepped(chance.uniform(timeline.start, timeline.end), by) for by in (-1, 0, 1))
        for moment in (
            LATEST,
            moment_at_step(opened.run, chance.randrange(40)),
            *map(timeline.moment, places),
        ):
            snapshot = opened.snapshot(chance.choice([opened.run.last_write, time.time()]), moment)
            json.dumps(status.document([status.run_report(opened.run, snapshot, moment)]), allow_nan=False)
            assert len(status_lines(snapshot)) >= 2
        assert all(reading.metric for reading in readings(opened.run))
    return len(open_runs)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(60))
def test_random_records_never_crash_a_snapshot(tmp_path, seed):
    chance = random.Random(seed)
    for rank in range(chance.randint(1, 3)):
        records, step, when = [start(rank, 3)], 0, T0
        for _ in range(chance.choice([3, 12, 40, 250])):
            step, when = (
                max(step + chance.choice([1] * 20 + [0, -9]), 0),
                when + chance.choice([1, 1, 1, 0, -2, 90]),
            )
            records.append(random_record(chance, rank, step, when))
        append(tmp_path / f"rank{rank}.jsonl", *records)
        (tmp_path / f"rank{rank}.out").write_text(
            chance.choice(["", steps(1, 30), "Epoch 1 val_loss 2\n" * 3])
        )
    assert judge_throughout(tmp_path, chance) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(60))
def test_a_random_mix_of_errors_never_crashes_a_snapshot(tmp_path, seed):
    chance = random.Random(seed)
    pieces = (
        [ending for ending, _, _ in CASES.values()]
        + [f"{each.sample}\n" for each in SIGNATURES]
        + [steps(1, 9)] * 9
    )
    for name in ("job.out", "job.err"):
        chosen = chance.choices(pieces, k=chance.randint(1, 5))
        text = "".join(
            labelled(chance.randrange(3), each) if chance.random() < 0.3 else each for each in chosen
        )
        (tmp_path / name).write_text(text)
    assert judge_throughout(tmp_path, chance) == 1
