"""Under a framework the weights are bit-identical to a run without the harness, and the log is right."""

# The scripts are strings, which read best unbroken.
# ruff: noqa: E501

import shutil
from importlib.util import find_spec

import pytest
import torch

from tests.harness.jobs import ROOT, run, write_script

# Each trains Lm for 3 steps of two micro-batches of 4 rows, and keeps every micro-batch's loss.
DEEPSPEED = """
os.environ["DS_ACCELERATOR"] = "cpu"
import deepspeed
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model, losses = Lm(), []
groups = [{"params": model.head.parameters()}, {"params": [model.words.weight, model.positions.weight]}]
config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2, "zero_optimization": {"stage": 1}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, 0.01), config=config)
for rows in TEXT[RANK::2].split(4):
    loss = engine(rows[:, :-1], rows[:, 1:])
    losses.append(loss.item())
    engine.backward(loss)
    engine.step()
report(model, losses=losses)
"""
TRAINER = """
os.environ["HF_HUB_OFFLINE"] = "1"
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
torch.manual_seed(0)
sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
model, losses = LlamaForCausalLM(LlamaConfig(vocab_size=11, **sizes)), []
def note(_, args, kwargs, output):
    losses.append(F.cross_entropy(output.logits[:, :-1].flatten(0, 1), kwargs["labels"][:, 1:].flatten()).item())
model.register_forward_hook(note, with_kwargs=True)
arguments = TrainingArguments(
    "out", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=4, gradient_accumulation_steps=2,
    num_train_epochs=1, learning_rate=0.01, logging_steps=1, save_strategy="no", report_to=[],
)
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": r[:8], "labels": r[:8]} for r in TEXT])
trainer.train()
report(model, losses=losses)
"""
LIGHTNING = """
os.environ["TORCHELASTIC_RUN_ID"] = "test"
import lightning
class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.lm = Lm()
    def training_step(self, rows):
        loss = self.lm(rows[:, :-1], rows[:, 1:])
        losses.append(loss.item())
        return loss
    def validation_step(self, rows):
        self.lm(rows[:, :-1], rows[:, 1:])
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)
torch.manual_seed(0)
model, losses = Lit(), []
lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, accumulate_grad_batches=2, logger=False
).fit(model, DataLoader(TEXT, 4, shuffle=True), DataLoader(TEXT, 6))
report(model, losses=losses)
"""
COMPOSER = """
from toy import *
import composer
from composer.utils import dist
class Model(composer.ComposerModel):
    def __init__(self):
        super().__init__()
        self.lm = Lm()
    def forward(self, rows):
        return self.lm(rows[:, :-1], rows[:, 1:])
    def loss(self, loss, rows):
        losses.append(loss.item())
        return loss
dist.initialize_dist("cpu")
torch.manual_seed(0)
model, losses = Model(), []
composer.Trainer(
    model=model, train_dataloader=DataLoader(TEXT, 8, sampler=dist.get_sampler(TEXT, shuffle=True)),
    optimizers=torch.optim.AdamW(model.parameters(), 0.01), device_train_microbatch_size=4,
    max_duration="1ep", device="cpu", seed=0, progress_bar=False,
).fit()
report(model, losses=losses)
"""


def assert_right(steps, own, plain):
    torch.testing.assert_close(own["weights"], plain["weights"], rtol=0, atol=0)
    assert [(step["step"], step["tokens"], step["samples"]) for step in steps] == [
        (n, 64, 8) for n in (1, 2, 3)
    ]
    means = torch.tensor(own["losses"]).view(3, 2).mean(dim=1)
    assert [step["loss"] for step in steps] == pytest.approx(means.tolist(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "source"),
    [("deepspeed", DEEPSPEED), ("transformers", TRAINER), ("lightning", LIGHTNING)],
    ids=["DeepSpeed ZeRO-1", "Trainer", "Lightning"],
)
def test_a_framework_is_only_observed(train, package, source):
    if find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    plain, observed = train(source, plain=True), train(source)
    for rank in (0, 1):
        assert_right(observed.records(rank, "step"), observed.result(rank), plain.result(rank))
        assert observed.info(rank)["dp_rank"] == rank


@pytest.mark.slow
def test_composer_is_only_observed(tmp_path):
    """Composer's environment holds an older torch, and nothing of this project's."""
    programs = ROOT / ".venv-composer/bin"
    if not (programs / "composer").exists():
        pytest.skip("composer is not installed")
    shutil.copy(ROOT / "tests/harness/toy.py", tmp_path)
    script = write_script(tmp_path, COMPOSER)

    def results():
        return [torch.load(tmp_path / f"result{rank}.bin") for rank in (0, 1)]

    run(tmp_path, "-n", 2, script, command=[programs / "composer"])
    plain = results()
    job = run(tmp_path, "--nproc", 2, script, command=[programs / "python", "-m", "harness"])
    for rank, own in enumerate(results()):
        assert_right(job.steps(rank), own, plain[rank])
