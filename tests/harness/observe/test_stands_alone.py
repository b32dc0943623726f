"""`--observe` and `harness.attach()` load only the observer, and change nothing but what they must wrap."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.harness.jobs import HARNESS, run, write_script

MAX_LINES = 2550
# The probes that say why a job is slow or NaN are folders with limits of their own.
OWN_LIMITS = {"profile": 600, "nan": 200}
INSPECT = """
    import builtins, io, json, os, random, sys, torch, harness
    import torch.distributed as dist
    seeds = torch.initial_seed(), random.getstate()
    if "attach" in sys.argv:
        harness.attach()
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.utils.data.DataLoader(torch.ones(4, 1)):
        model(batch).sum().backward()
        optimizer.step()
    harness.log(done=1)
    assert seeds == (torch.initial_seed(), random.getstate())
    try:
        sys.exit(f"there is a process group, of {dist.get_world_size()}")
    except ValueError:
        pass
    functions = [builtins.open, io.open, os.mkdir, os.rename, os.replace, os.remove, os.unlink, torch.save]
    assert not [function for function in functions if hasattr(function, "__wrapped__")]
    files = [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "harness"]
    print("loaded", json.dumps(files))
"""


@pytest.mark.parametrize("command", [[*HARNESS, "--observe"], [sys.executable]], ids=["--observe", "attach"])
def test_it_opens_no_group_sets_no_seed_patches_no_file_function_and_is_small(tmp_path, command):
    job = run(tmp_path, write_script(tmp_path, INSPECT), "attach" * (len(command) == 1), command=command)
    assert len(job.steps()) == 4
    files = [Path(file) for file in json.loads(job.output.partition("loaded")[2].splitlines()[0])]
    assert not {"parallel", "checkpoint", "launch"} & {file.parent.name for file in files}
    lines = Counter()
    for file in files:
        part = file.parent.name if file.parent.name in OWN_LIMITS else "rest"
        lines[part] += len(file.read_text().splitlines())
    assert not lines - Counter(rest=MAX_LINES, **OWN_LIMITS), lines


def test_observe_leaves_unseeded_ranks_their_own_random_numbers(train):
    first, second = train("report(drawn=torch.rand(4).tolist())", flags=["--observe"]).results()
    assert first != second


@pytest.mark.parametrize(
    ("stuck", "last_frame"),
    [("optimizer = torch.optim.SGD(model.parameters(), 0.1)", "<module>"), ("loss.backward()", "backward")],
)
def test_a_waiting_ranks_stack_ends_in_the_script_or_in_torch(train, stuck, last_frame):
    """Rank 0 waits inside the harness, for a rank 1 that comes once it has seen that in rank 0's log."""
    source = """
        from harness.observe import heartbeat
        heartbeat.TICK_S = heartbeat.BEAT_S = heartbeat.OVERDUE_S = 0.05
        def beats_with_stack(): return Path("logs/run/rank0.jsonl").read_text().count('"stack"')
        def delay():
            Path(f"at{RANK}").touch()
            while RANK and not (Path("at0").exists() and Path("logs/run/rank0.jsonl").exists()):
                time.sleep(0.05)
            before = RANK and beats_with_stack()
            while RANK and beats_with_stack() < before + 20:
                time.sleep(0.05)
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loss = model(X).sum()
        loss.backward()
        optimizer.step()
    """
    job = train(source.replace(stuck, f"delay(); {stuck}"))
    stacks = [beat["stack"] for beat in job.records(0, "beat") if "stack" in beat]
    waiting = max(stacks, key=stacks.count)
    files = [Path(line.split('"')[1]) for line in waiting.splitlines()]
    assert {file.name for file in files if "torch" not in file.parts} == {"warm.py", "train.py"}, waiting
    assert waiting.split()[-1] in (last_frame, "__init__")
