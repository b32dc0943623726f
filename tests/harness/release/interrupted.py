"""The job that wrote run/ under release 0.1.0, on two ranks. That folder is never written again.

Its argument is the number of epochs. Rank 1 raised after step 11, so run/ holds the checkpoint of step 10, in
the middle of the second epoch. uninterrupted.json is what the same release printed for two whole epochs.
"""

import json
import os
import random
import sys

import numpy as np
import torch

import harness

torch.manual_seed(0)
inputs = torch.randn(32, 4)
model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Dropout(0.3), torch.nn.Linear(3, 1))
optimizer = torch.optim.AdamW(model.parameters(), 0.05)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)
loader = torch.utils.data.DataLoader(range(32), batch_size=2, shuffle=True)
state = harness.resume(model=model, optimizer=optimizer, scheduler=scheduler, extra={"rows": []}, every=10)
for _ in state.epochs(int(sys.argv[1])):
    for rows in loader:
        if "fail" in sys.argv and os.environ["RANK"] == "1" and len(state.extra["rows"]) == 11:
            raise KeyError("label")
        optimizer.zero_grad()
        (model(inputs[rows]) - random.random() - np.random.rand()).pow(2).mean().backward()
        optimizer.step()
        scheduler.step()
        state.extra["rows"].append(rows.tolist())
        harness.log(bias=model[2].bias.item())
weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
print("result", json.dumps({"rows": state.extra["rows"], "weights": weights}))
