"""Each view as text.

After an intended change, write them again with UPDATE_SNAPSHOTS=1, and read the diff.
"""

import os
import time
from pathlib import Path

import pytest

from dmon.live import ReplayOptions
from tests.logs import T0, append, record, write_profile, write_run
from tests.tui.driving import driven, opened
from tui.screen.help_panel import KEYS

FOLDER = Path(__file__).with_name("snapshots")
VIEWS = {
    "overview": [],
    "ranks": ["2"],
    "grid": ["2", "g"],
    "rank": ["2", "enter"],
    "metrics": ["3"],
    "output": ["4"],
    "events": ["5"],
    "profile": ["6"],
    "runs": ["r"],
    "help": ["?"],
}


@pytest.fixture
def logs(tmp_path, monkeypatch):
    def change(rank, step):
        slow = {"step_s": 1.25, "wait_s": 0.27 * (rank != 3), "data_s": 0.26 if rank == 3 else 0.01}
        return {**(slow if step > 220 else {}), **({"loss": 7} if step == 150 else {})}

    monkeypatch.setenv("TZ", "UTC")
    time.tzset()
    write_run(
        tmp_path / "llama", 4, 320, gpus=True, total_steps=1000, job_id="48211", change=change, end=None
    )

    def slow(rank, step):
        return step > 220 and ({"data": 0.26} if rank == 3 else {"sync": 0.28})

    write_profile(tmp_path / "llama", 4, 320, change=slow)
    evaluations = [
        record("metrics", T0 + step, step=step, metrics={"eval_loss": 400 / step}) for step in (100, 200)
    ]
    append(
        tmp_path / "llama/rank0.jsonl", *evaluations, record("checkpoint", T0 + 100, step=100, path="ckpt.pt")
    )
    for rank in range(4):
        (tmp_path / f"llama/rank{rank}.out").write_text(f"loading data\nshard {rank}\nready\n")
    yield tmp_path
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize("size", [(80, 24), (160, 50)], ids=["80x24", "160x50"])
@pytest.mark.parametrize("view", VIEWS)
@driven
async def test_a_view_matches_its_snapshot(logs, view, size):
    path = FOLDER / f"{view}-{size[0]}x{size[1]}.txt"
    async with opened(logs, size=size, replay=ReplayOptions(at_step=320)) as screen:
        await screen.sees("step 320")
        await screen.press(*VIEWS[view])
        if os.environ.get("UPDATE_SNAPSHOTS"):
            await screen.pilot.pause(1.5)
            path.write_text(screen.text + "\n")
        await screen.sees(lambda text: text + "\n" == path.read_text())


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[2] / "docs/screen.md").read_text()
    assert [
        keys for rows in KEYS.values() for keys, what in rows if f"| `{keys}` | {what} |" not in manual
    ] == []
