"""Scripts with a planted NaN, and what dmon says of their logs."""

import textwrap

from tests import logs

# `Faulty` spoils the rows whose first feature is MARK, and only sample BAD has that.
BAD = 37
PARTS = f"""
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
MARK, BAD = 7.0, {BAD}
X[BAD, 0] = MARK
class Faulty(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
    def forward(self, hidden, x):
        sound = (x[:, :1] != MARK).to(hidden.dtype)
        if self.how == "forward":
            return hidden + torch.log(2 * sound - 1)
        return hidden + (hidden * hidden * sound + sound).sqrt() if self.how == "backward" else hidden
class Net(nn.Module):
    def __init__(self, how="forward"):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Dropout(0.1))
        self.blocks = nn.ModuleList([nn.Linear(8, 8), Faulty(how)])
        self.norm, self.head = nn.BatchNorm1d(8), nn.Linear(8, 2)
    def forward(self, x):
        return self.head(self.norm(self.blocks[1](self.blocks[0](self.stem(x)), x)))
"""


def script(source):
    return PARTS + textwrap.dedent(source)


def status(job, at=None):
    """The run's JSON."""
    opened = logs.observe(job.run_dir)
    moment = logs.LATEST if at is None else logs.moment_at_step(opened.run, at)
    return logs.strict(logs.run_report(opened.run, opened.snapshot(opened.run.last_write, moment), moment))


def console_lines(job):
    return [line for line in job.output.splitlines() if "dmon status" in line]
