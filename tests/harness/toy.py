"""What the test scripts share: a little data, two small models, and a way to hand results back."""

# The scripts take these imports over with `from toy import *`.
# ruff: noqa: F401
import io
import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

B = int(sys.argv[1]) if sys.argv[1:] else 4
RANK = int(os.environ.get("RANK", 0))

_numbers = torch.Generator().manual_seed(1)
X = torch.randn(48, 6, generator=_numbers)
Y = X[:, :2].sin() + X[:, 2:4]
DATA = TensorDataset(X, Y)
TEXT = torch.randint(11, (48, 9), generator=_numbers)


class Stream(IterableDataset):
    def __init__(self, shuffle=False):
        self.shuffle = shuffle

    def __iter__(self):
        order = list(range(len(X)))
        if self.shuffle:
            random.shuffle(order)
        return (DATA[i] for i in order)


class Lm(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.words, self.head = nn.Embedding(8, 8), nn.Embedding(11, 8), nn.Linear(8, 11)

    def forward(self, inputs, targets):
        logits = self.head((self.positions(torch.arange(8)[None]) + self.words(inputs)).tanh())
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def mlp(*extra, seed=0):
    if seed is not None:
        torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), *extra, nn.Tanh(), nn.Linear(8, 2))


def fit(model, loader, epochs=2, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            losses.append(loss.item())
            loss.backward()
            optimizer.step()
    return losses


def report(model=None, **values):
    if model is not None:
        weights = (p.detach() for p in model.parameters())
        values["weights"] = [w.to_local() if hasattr(w, "to_local") else w for w in weights]
    # Not straight to the file, which would be logged as a checkpoint.
    torch.save(values, buffer := io.BytesIO())
    Path(f"result{RANK}.bin").write_bytes(buffer.getvalue())
