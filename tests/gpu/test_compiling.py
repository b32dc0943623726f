"""Observing a GPU makes torch.compile compile nothing more."""

import pytest

SOURCE = """
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
torch.cuda.set_device(RANK)
mesh = dist.init_device_mesh("cuda", (2,))
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 8), nn.Linear(8, 2)
    def forward(self, x):
        return self.second(self.first(x).tanh()).sin()
model, graphs, seen = Net().cuda(), [], []
WRAP
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def backend(graph, inputs):
    graphs.append(graph)
    return graph
@torch.compile(backend=backend)
def backward(x):
    loss = model(x).square().mean()
    loss.backward()
    dist.all_reduce(loss.detach())
for x in DataLoader(X[:16], 4):
    backward(x.cuda())
    optimizer.step()
    optimizer.zero_grad()
    seen.append(len(graphs))
report(seen=seen)
"""
WRAPS = {
    "ddp": "model = nn.parallel.DistributedDataParallel(model)",
    "fsdp2": "fully_shard(model.first, mesh=mesh), fully_shard(model, mesh=mesh)",
    "tp": "parallelize_module(model, mesh, {'first': ColwiseParallel(), 'second': RowwiseParallel()})",
}


@pytest.mark.slow
@pytest.mark.parametrize("wrap", WRAPS)
def test_as_many_graphs_are_compiled_as_without_the_observer(train, wrap):
    source = SOURCE.replace("WRAP", WRAPS[wrap])
    observed, plain = train(source), train(source, plain=True)
    assert observed.results() == plain.results() and plain.result()["seen"][0] > 0
    assert observed.column("step") == [1, 2, 3, 4] and "probe failed" not in observed.output
