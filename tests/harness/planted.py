"""A training loop with one planted cost, which times its own phases. Its settings come from variables."""

import pytest

from dmon.profile.values import PHASES

LOOP = """
from collections import Counter
from contextlib import contextmanager
__import__("gc").disable()  # One collection in a forked process can outlast many steps.
setting, spent = os.environ.get, Counter()
COST, DEVICE, KERNEL_S = setting("COST"), setting("DEVICE", "cpu"), float(setting("KERNEL_S", 0))

@contextmanager
def timed(name):
    began = time.perf_counter()
    yield
    spent[name] += time.perf_counter() - began

def decode_jpeg(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end: pass

def log_norms(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end: pass

class Images(torch.utils.data.Dataset):
    def __len__(self): return 10**5
    def __getitem__(self, index):
        if COST == "loader" or (COST == "rank" and RANK == 1):
            decode_jpeg(0.01)
        return torch.ones(6)

class Layer(nn.Module):
    def forward(self, x):
        if KERNEL_S:
            kernel(KERNEL_S)
        if COST == "layer":
            time.sleep(0.03)
        return x

model = mlp(Layer()).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), 1e-9)
state = [torch.zeros(1000) for _ in range(400)]
batches = iter(DataLoader(Images(), 4, num_workers=int(setting("WORKERS", 0))))
for step in range(int(setting("STEPS", 120))):
    with timed("data"):
        x = next(batches)
    with timed("forward"):
        loss = model(x.to(DEVICE, non_blocking=True)).square().mean()
    with timed("backward"):
        loss.backward()
    with timed("optimizer"):
        optimizer.step()
    if step == 0:
        spent.clear()
    with timed("other"):
        optimizer.zero_grad()
        value = loss.item()
        if COST == "stray":
            with timed("stray"):
                log_norms(0.03)
        if COST == "saving":
            torch.save(state, "state.pt")
report(spent=dict(spent))
"""


def truth(run, rank=0):
    """The shares that the job has measured itself."""
    spent = run.result(rank)["spent"]
    whole = sum(spent.get(phase, 0.0) for phase in PHASES)
    return {name: seconds / whole for name, seconds in spent.items()}


def close_to(share):
    return pytest.approx(share, abs=0.05)
