"""Lightning, the Trainer and Accelerate hand each number on to other tools, and the log still has it once."""

import sys

import pytest

from tests.harness.followed import DMON_RUN
from tests.harness.jobs import read_records, run, write_script
from tests.harness.tools import OFFLINE, STEPS, config, needs, readings
from tests.logs import snapshot

pytestmark = pytest.mark.slow

LIT = """
import harness
harness.attach()
import lightning, torchmetrics
from lightning.pytorch.loggers import *
class Lit(lightning.LightningModule):
    def __init__(self, width=8, hf_token="abc123xyz"):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.mean = mlp(), torchmetrics.MeanMetric()
    def training_step(self, batch, index):
        self.log("index", float(index), on_epoch=True)
        if index == 1:
            self.log("rare", 1.0, logger=False)
        return F.mse_loss(self.net(batch[0]), batch[1])
    def validation_step(self, batch, index):
        self.log("val_loss", float(index))
        self.mean.update(2.0 * index)
        self.log("mean", self.mean)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
def fit(resume=None, model=None, **options):
    trainer = lightning.Trainer(accelerator="cpu", devices=1, enable_progress_bar=False, **options)
    trainer.fit(model or Lit(), DataLoader(DATA, 4), DataLoader(DATA, 12), ckpt_path=resume)
    return trainer
"""


def records(job, event):
    (path,) = job.folder.glob("logs/*/rank0.jsonl")
    return [record for record in read_records(path) if record["event"] == event]


def told(job, field):
    return [record[field] for record in records(job, "info") if field in record]


@needs("lightning", "tensorboard", "mlflow", "wandb")
@pytest.mark.parametrize(
    ("logger", "label"),
    [
        ("False", []),
        ("True", []),
        ("[TensorBoardLogger('tb', 'wide'), MLFlowLogger(), WandbLogger(prefix='a')]", ["wide"]),
    ],
    ids=["no logger", "the default logger", "three loggers"],
)
def test_lightning(train, logger, label):
    options = "max_epochs=2, limit_train_batches=5, accumulate_grad_batches=2, log_every_n_steps=1"
    source = f"{LIT}fit(logger={logger}, {options})"
    job = train(source, ranks=1, plain=True, env=OFFLINE | {"WANDB_MODE": "disabled"})
    assert readings(records(job, "metrics")) == {
        "index_step": [(1, 1), (2, 3), (3, 4), (4, 1), (5, 3), (6, 4)],
        "index_epoch": [(3, 2), (6, 2)],
        "rare": [(1, 1), (4, 1)],
        "val_loss": [(3, 1.5), (6, 1.5)],
        "mean": [(3, 3), (6, 3)],
    }
    assert config(records(job, "info")) == {"width": 8, "hf_token": "***"}
    assert (told(job, "total_steps"), told(job, "label")) == ([6], label) and "warning: the" not in job.out()


@needs("lightning")
def test_lightnings_total_follows_max_steps_a_second_fit_and_manual_optimisation(train):
    source = """
class Manual(Lit):
    automatic_optimization = False
    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        if index % self.hparams.width == 0:
            self.optimizers().step()
fit(logger=False, max_steps=5, max_epochs=3)
fit(logger=False, max_steps=50, max_epochs=1, limit_train_batches=0.5)
fit(model=Manual(1), logger=False, max_epochs=1)
fit(model=Manual(2), logger=False, max_epochs=1)
"""
    job = train(LIT + source, ranks=1, plain=True)
    assert told(job, "total_steps") == [5, 11, 23, 35, 0] and len(records(job, "step")) == 29


@needs("lightning")
def test_a_resumed_fit_goes_on_from_its_checkpoint(train):
    first = train(f"{LIT}fit(logger=False, max_epochs=1).save_checkpoint('last.ckpt')", ranks=1, plain=True)
    job = train(f"{LIT}fit('{first.folder}/last.ckpt', logger=False, max_epochs=2)", ranks=1, plain=True)
    assert told(job, "total_steps") == [24]
    assert [record["step"] for record in records(job, "step")] == list(range(13, 25))


@needs("pytorch_lightning", "wandb")
def test_lightnings_older_package_and_a_loggers_name(train):
    source = LIT.replace("lightning.pytorch", "lightning").replace("lightning", "pytorch_lightning")
    source += "fit(logger=WandbLogger('wide'), max_steps=2)"
    job = train(source, ranks=1, plain=True, env=OFFLINE | {"WANDB_MODE": "disabled"})
    assert readings(records(job, "metrics"))["index_step"] == [(1, 0), (2, 1)]
    assert (told(job, "total_steps"), told(job, "label")) == ([2], ["wide"])


TRAINER = """
import harness
harness.attach()
import dataclasses, wandb
from transformers import HfArgumentParser, Trainer, TrainerCallback, TrainingArguments
@dataclasses.dataclass
class Own:
    depth: int = 2
class Net(nn.Linear):
    def forward(self, x, labels):
        return {"loss": F.mse_loss(super().forward(x), labels)}
class Callback(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "eval_loss" in logs:
            wandb.log({"twice": 2 * logs["eval_loss"], "eval/loss": logs["eval_loss"]})
wandb.init(mode="disabled")
flags = "--output_dir out --use_cpu --per_device_train_batch_size 4 --gradient_accumulation_steps 5"
flags += " --num_train_epochs 2 --logging_steps 2 --eval_strategy epoch --save_strategy epoch --optim sgd "
_, arguments = HfArgumentParser([Own, TrainingArguments]).parse_args_into_dataclasses((flags + FLAGS).split())
rows = [{"x": x, "labels": y} for x, y in DATA]
arguments.report_to = ["tensorboard", "mlflow", "wandb"] if "run_name" in FLAGS else []
trainer = Trainer(Net(6, 2), arguments, train_dataset=rows, eval_dataset=rows, callbacks=[Callback()])
trainer.train(os.environ.get("RESUME"))
report(history=trainer.state.log_history)
"""


@needs("transformers", "tensorboard", "mlflow", "wandb")
def test_the_trainer(train):
    flags = "--run_name sft --hub_token abc123xyz"
    job = train(f"FLAGS = {flags!r}{TRAINER}", ranks=1, plain=True, env=OFFLINE)
    history, logged = job.result()["history"], readings(records(job, "metrics"))
    own = {name.removeprefix("logged_"): dict(each) for name, each in logged.items()}
    assert own.pop("twice") == {step: 2 * loss for step, loss in own["eval_loss"].items()}
    names = {name for entry in history for name in entry} - {"step"}
    assert own == {name: {each["step"]: each[name] for each in history if name in each} for name in names}
    assert [len(logged[name]) for name in ("logged_loss", "eval_loss")] == [3, 2]
    settings = config(records(job, "info"))
    assert (settings["depth"], settings["gradient_accumulation_steps"], settings["hub_token"]) == (
        2,
        5,
        "***",
    )
    assert (told(job, "total_steps"), told(job, "label")) == (
        [6],
        ["sft"],
    ) and "warning: the" not in job.out()

    env = OFFLINE | {"RESUME": job.folder / "out/checkpoint-3"}
    resumed = train(f"FLAGS = ''{TRAINER}", ranks=1, plain=True, env=env)
    assert [record["step"] for record in records(resumed, "step")] == [4, 5, 6]
    assert [step for step, _ in readings(records(resumed, "metrics"))["logged_loss"]] == [4, 6]
    assert (told(resumed, "total_steps"), told(resumed, "label")) == ([6], [])


@needs("accelerate", "tensorboard")
@pytest.mark.parametrize("tracker", [None, "tensorboard"])
def test_accelerate_logs_the_main_processes_numbers(train, tracker):
    source = f"""
from accelerate import Accelerator
accelerator = Accelerator(cpu=True, log_with={tracker!r}, project_dir="out")
accelerator.init_trackers("project", {{"width": 8}})
for step in steps(2):
    accelerator.log({{"acc": step if RANK == 0 else -1, "note": "text"}}, step=step * 64)
"""
    job = train(STEPS + source, flags=["--observe"])
    assert [readings(job.records(rank, "metrics")) for rank in (0, 1)] == [{"acc": [(1, 1), (2, 2)]}, {}]
    assert config(job.records(0, "info")) == {"width": 8}


@needs("accelerate", "wandb")
def test_under_dmon_run_where_the_tools_own_import_of_torch_starts_the_observer(tmp_path):
    source = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", type=float, default=0.5)
        args = parser.parse_args()
        from accelerate import Accelerator
        import torch
        accelerator = Accelerator(cpu=True, log_with="wandb")
        accelerator.init_trackers("project", init_kwargs={"wandb": {"name": "wide"}})
        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], args.lr)
        for step in range(2):
            weight.sum().backward()
            optimizer.step()
            accelerator.log({"weight": weight})
    """
    launch = write_script(tmp_path, f"{sys.executable} {write_script(tmp_path, source)}", "launch.sh")
    env = OFFLINE | {"WANDB_MODE": "disabled"}
    job = run(tmp_path, "sh", launch, command=DMON_RUN, env=env)
    assert readings(job.records(0, "metrics")) == {"weight": [(1, 0.5), (2, -0.5)]}
    found = snapshot(job.run_dir)
    assert (found.name, found.config) == ("wide", {"lr": 0.5})
