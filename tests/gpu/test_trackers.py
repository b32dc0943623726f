"""Taking a number from a script's tool adds no wait for the GPU."""

import pytest

from tests.harness.tools import OFFLINE, STEPS, needs, readings

# A disabled W&B and an Accelerator without trackers read no tensor, so any wait would be the observer's.
TOOLS = """
import accelerate, wandb
wandb.init(mode="disabled")
accelerator = accelerate.Accelerator()
counter = torch.zeros((), device="cuda")
for step in steps(5, "cuda"):
    kernel(LAST_S if step == 5 else 0.05)
    wandb.log({"count": counter.add_(1)})
    accelerator.log({"train/count": counter, "half": counter.half() / 2})
"""
LIGHTNING = """
import lightning
class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()
    def training_step(self, batch):
        self.log("own", loss := F.mse_loss(self.net(batch[0]), batch[1]), on_epoch=True)
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
options = dict(logger=False, enable_progress_bar=False, enable_checkpointing=False)
lightning.Trainer(accelerator="cuda", devices=1, max_epochs=1, **options).fit(Lit(), DataLoader(DATA, 8))
"""
WRITER = """
from torch.utils.tensorboard import SummaryWriter
writer = SummaryWriter("tb")
for step in steps(5, "cuda"):
    writer.add_scalar("count", torch.ones((), device="cuda") * step, step)
"""


@needs("accelerate", "wandb")
def test_the_script_runs_ahead_of_its_gpu_and_each_value_arrives_once(train):
    source = f"LAST_S = 600{STEPS}{TOOLS}Path('launched').touch()\ntorch.cuda.synchronize()"
    with train.started(source, ranks=1, env=OFFLINE) as run:
        run.until(lambda: len(run.records(0, "metrics")) == 8 and (run.folder / "launched").exists())
    assert readings(run.records(0, "metrics")) == {
        "count": [(step, step) for step in range(1, 5)],
        "half": [(step, step / 2) for step in range(1, 5)],
    }


@pytest.mark.slow
@needs("accelerate", "lightning", "tensorboard", "wandb")
@pytest.mark.parametrize(
    ("source", "name", "points"),
    [(TOOLS, "count", 5), (WRITER, "count", 5), (LIGHTNING, "own_step", 6)],
    ids=["W&B and Accelerate", "TensorBoard", "Lightning"],
)
def test_no_synchronisation_is_added(train, gpus, source, name, points):
    gpus.need_simulator("a count of synchronisations")
    source = f"LAST_S = 0.05{STEPS}{source}report(syncs=synchronizations())"
    observed = train(source, ranks=1, env=OFFLINE)
    assert observed.result() == train(source, ranks=1, env=OFFLINE, plain=True).result()
    assert len(readings(observed.records(0, "metrics"))[name]) == points
