"""Runs scripts that log to real tools, none of which reaches a network, and reads what dmon made of it."""

from collections import defaultdict
from importlib.util import find_spec

import pytest

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_CONFIG_DIR": "wandb-config",
    "WANDB_CACHE_DIR": "wandb-cache",
    "WANDB_DATA_DIR": "wandb-data",
    "MLFLOW_TRACKING_URI": "mlruns",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "HF_HUB_OFFLINE": "1",
}
# `steps(n)` trains, and gives the number of each step once it is done.
STEPS = """
def steps(count, device="cpu"):
    model, x = mlp().to(device), X.to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(1, count + 1):
        model(x).square().mean().backward()
        optimizer.step()
        yield step
"""


def needs(*packages):
    missing = [package for package in packages if find_spec(package) is None]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


def readings(records):
    """Each name's steps and values, as often as the log holds them."""
    found = defaultdict(list)
    for record in records:
        for name, value in record["metrics"].items():
            found[name].append((record["step"], value))
    return dict(found)


def config(records):
    return {name: value for record in records for name, value in record.get("config", {}).items()}
