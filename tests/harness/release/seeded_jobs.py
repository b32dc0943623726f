"""Seeded jobs that use toy.py. curves.json holds the loss curves that release 0.1.0 gave them.

Each is the mean over the ranks. That release gave the ranks other random numbers, so a job that the harness
makes parallel has no dropout, and the curve of "no loader" is a later release's. So is that of "shuffled",
whose seed depended on the script's line numbers.
"""

FIT = "model = mlp(); fit(model, {})"
SHUFFLED = FIT.format("DataLoader(DATA, 8, shuffle=True)")
WEIGHTED = "torch.utils.data.WeightedRandomSampler(X[:, 0].abs(), 48)"
NO_LOADER = """
model = mlp(nn.BatchNorm1d(8))
optimizer = torch.optim.AdamW(model.parameters(), 0.05)
for step in range(12):
    rows = [*torch.randint(48, (4,)).tolist(), random.randrange(48), np.random.randint(48)]
    (F.mse_loss(model(X[rows]), Y[rows]) / 2).backward()
    if step % 2:
        optimizer.step()
        optimizer.zero_grad()
"""
OWN_DDP = """
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(mlp(nn.Dropout(0.2), seed=RANK))
fit(model, DataLoader(DATA, 8, sampler=torch.utils.data.DistributedSampler(DATA)))
"""

# The source, the number of ranks, and the harness's options.
JOBS = {
    "one rank": (SHUFFLED.replace("mlp()", "mlp(nn.Dropout(0.2))"), 1, ["--seed", 1]),
    "in order": (FIT.format("DataLoader(DATA, 8)"), 2, ["--seed", 1]),
    "shuffled": (SHUFFLED, 2, ["--seed", 1]),
    "split batches": (SHUFFLED, 3, ["--seed", 1, "--split-batch"]),
    "a weighted sampler": (FIT.format(f"DataLoader(DATA, 8, sampler={WEIGHTED})"), 2, ["--seed", 1]),
    "an iterable data set": (FIT.format("DataLoader(Stream(shuffle=True), 8)"), 2, ["--seed", 1]),
    "no loader": (NO_LOADER, 2, ["--seed", 1]),
    "observed DDP": (OWN_DDP, 2, ["--observe"]),
}
