"""Rule 2: a restart draws the first start's split, and not its batches."""

import json

import pytest

from tests.harness.jobs import run, write_script

SCRIPT = """
import json, os, random, torch
from torch.utils.data import DataLoader
{seed}
split, seen = torch.randperm(400)[:300].tolist(), []
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-6)
if os.path.exists("model.pt"):
    model.load_state_dict(torch.load("model.pt"))
for rows in {batches}:
    seen.append(rows.tolist())
    model(rows[:, None].float()).mean().backward()
    optimizer.step()
torch.save(model.state_dict(), "model.pt")
print("result", json.dumps([split, seen]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "batches"),
    [
        ("", "(torch.tensor(random.sample(split, 30)) for _ in range(8))"),
        ("torch.manual_seed(0)", "DataLoader(split, 30, shuffle=True)"),
    ],
    ids=["unseeded with no loader", "seeded with a loader"],
)
def test_a_second_start_keeps_the_split_and_draws_new_batches(tmp_path, seed, batches):
    script = write_script(tmp_path, SCRIPT.format(seed=seed, batches=batches))
    starts = []
    for _ in range(2):
        job = run(tmp_path, "--nproc", 2, "--name", "run", script)
        starts.append(json.loads((job.run_dir / "rank0.out").read_text().rpartition("result")[2]))
    (split, first), (again, second) = starts
    assert split == again
    assert not any(batch in first for batch in second[1:])
