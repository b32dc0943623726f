"""A NaN under the Trainer, Lightning and DeepSpeed."""

from importlib.util import find_spec

import pytest

from tests.harness.nans import BAD, script, status

pytestmark = pytest.mark.slow
TRAINER = """
    os.environ["HF_HUB_OFFLINE"] = "1"
    from transformers import Trainer, TrainingArguments
    class Model(Net):
        def forward(self, x, labels): return {"loss": F.mse_loss(super().forward(x), labels)}
    class InOrder(Trainer):
        def _get_train_sampler(self, *_): return torch.utils.data.SequentialSampler(self.train_dataset)
    arguments = TrainingArguments(
        "out", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=2, gradient_accumulation_steps=2,
        num_train_epochs=2, save_steps=2, save_only_model=True, report_to=[],
    )
    InOrder(Model(), arguments, train_dataset=[{"x": x, "labels": y} for x, y in DATA]).train()
"""
LIGHTNING = """
    os.environ["TORCHELASTIC_RUN_ID"] = "test"
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()
        def training_step(self, batch): return F.mse_loss(self.net(batch[0]), batch[1])
        def configure_optimizers(self): return torch.optim.AdamW(self.parameters(), 0.01)
    saves = ModelCheckpoint("out", "{step}", every_n_train_steps=2, save_top_k=-1)
    lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False, callbacks=[saves]
    ).fit(Lit(), DataLoader(DATA, 4, sampler=torch.utils.data.DistributedSampler(DATA, 2, RANK, False)))
"""
DEEPSPEED = """
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    model = Net()
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2}}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    batches = [*DataLoader(DATA, 4, sampler=torch.utils.data.DistributedSampler(DATA, shuffle=False))]
    for x, y in batches + batches[4:5] * STAYS:
        engine.backward(F.mse_loss(engine(x), y))
        engine.step()
"""


@pytest.mark.parametrize(
    ("package", "source", "rank", "samples", "module", "checkpoint"),
    [
        ("transformers", TRAINER, 0, [36, BAD], "blocks.1", "out/checkpoint-4"),
        ("lightning", LIGHTNING, 1, [33, 35, BAD, 39], "net.blocks.1", "out/step=4.ckpt"),
    ],
    ids=["Trainer", "Lightning"],
)
@pytest.mark.parametrize("stops", [False, True])
def test_the_origin_is_found(train, stops, package, source, rank, samples, module, checkpoint):
    if not find_spec(package):
        pytest.skip(f"{package} is not installed")
    job = train(script(source), flags=["--observe", *["--stop-on-nan"] * stops], check=not stops)
    found = status(job)
    wanted = {"step": 5, "ranks": [rank], "samples": samples, "module": module if stops else None}
    assert {name: found["nan"][name] for name in wanted} == wanted, (found["diagnosis"], job.output)
    assert found["checkpoint"] == (checkpoint and {"step": 4, "path": str(job.folder / checkpoint)})


@pytest.mark.skipif(not find_spec("deepspeed"), reason="deepspeed is not installed")
@pytest.mark.parametrize("stays", [0, 6])
def test_what_deepspeed_skips_is_no_fault_unless_the_loss_stays_nan(train, stays):
    source = f"STAYS = {stays}{script(DEEPSPEED)}"
    job = train(source, flags=["--observe", "--stop-on-nan"], check=False)
    diagnosis = status(job)["diagnosis"] or {}
    wanted = (3, 1, "blocks.1") if stays else (0, None, None)
    assert (job.code, diagnosis.get("rank"), diagnosis.get("module")) == wanted, job.output
