"""What a script gives to TensorBoard, W&B and MLflow reaches the log once, and still reaches its tool."""

import json
import sys
import textwrap

import pytest

from tests.commands import installed
from tests.harness.jobs import run
from tests.harness.tools import OFFLINE, STEPS, config, needs, readings

WRITER = "from torch.utils.tensorboard import SummaryWriter\nwriter = SummaryWriter('tb')\n"
KEY = "hf_" + "a1" * 17


def script(*parts):
    return STEPS + "".join(map(textwrap.dedent, parts))


def status(folder, *flags):
    return json.loads(installed("status", folder, "--json", *flags).out)["runs"][0]


@needs("tensorboard")
def test_tensorboards_numbers_land_on_the_runs_own_steps(train):
    source = """
        writer.add_scalar("Loss/val", 9.0, 0)
        for step in steps(3):
            writer.add_scalar("loss", 100.0, step * 4096)
            writer.add_scalar(tag="acc", scalar_value=np.float32(step / 4), global_step=0)
            writer.add_scalars("norm", {"a": torch.tensor(step), "b": np.array([0.5])})
        writer.add_scalar("Loss/val", torch.tensor([2.0]), 1)
        writer.add_hparams({"width": 8}, {"best": 0.75})
        writer.close()
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        report(own=[(each.step, each.value) for each in EventAccumulator("tb").Reload().Scalars("loss")])
    """
    job = train(script(WRITER, source), ranks=1)
    assert job.result()["own"] == [(4096, 100), (8192, 100), (12288, 100)]
    assert readings(job.records(0, "metrics")) == {
        "Loss/val": [(0, 9), (3, 2)],
        "logged_loss": [(1, 100), (2, 100), (3, 100)],
        "acc": [(1, 0.25), (2, 0.5), (3, 0.75)],
        "norm/a": [(1, 1), (2, 2), (3, 3)],
        "norm/b": [(1, 0.5), (2, 0.5), (3, 0.5)],
        "best": [(3, 0.75)],
    }
    found = status(job.run_dir)
    assert (found["step"], found["config"], found["loss"]["last"]) == (
        3,
        {"width": 8},
        job.column("loss")[-1],
    )
    assert found["eval_loss"] == found["metrics"]["Loss/val"] and found["eval_loss"]["last"] == 2
    assert job.out() == ""


@needs("tensorboardX")
def test_ranks_that_give_different_values_are_averaged(train):
    source = """
        from tensorboardX import SummaryWriter
        writer = SummaryWriter("tb")
        for step in steps(2):
            writer.add_scalar("all", RANK, step)
            if RANK == 0:
                writer.add_scalar("first", 5, step)
    """
    found = status(train(script(source)).run_dir)["metrics"]
    assert [(found[name]["points"], found[name]["last"]) for name in ("all", "first")] == [(2, 0.5), (2, 5)]


@needs("wandb")
@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_wandb(train, mode):
    source = f"""
        import wandb
        run = wandb.init(config={{"optim": {{"lr": 0.1, "apiKey": "s3cret"}}, "resume": None}})
        wandb.config.update({{"hub": "{KEY}"}})
        wandb.config.depth = 2
        for step in steps(2):
            others = {{"text": "a", "vector": torch.ones(3), "table": wandb.Table(["a"], [[1]])}}
            wandb.log({{"val": {{"acc": step / 2}}, **others}}, commit=False)
            run.log({{"reward": torch.tensor(2.0 * step), "lr": 7}}, step=step * 1000)
        run.log({{}}, commit=True)
        report(reward=float(run.summary["reward"]))
        run.finish()
    """
    job = train(script(source), ranks=1, env=OFFLINE | {"WANDB_MODE": mode})
    assert job.result() == {"reward": 4} and "harness:" not in job.out()
    assert readings(job.records(0, "metrics")) == {
        "val.acc": [(1, 0.5), (2, 1)],
        "reward": [(1, 2), (2, 4)],
        "logged_lr": [(1, 7), (2, 7)],
    }
    settings = {"optim.lr": 0.1, "optim.apiKey": "***", "resume": None, "hub": "***", "depth": 2}
    assert config(job.records(0, "info")) == settings


@needs("mlflow", "tensorboard", "wandb")
def test_a_number_that_goes_to_several_tools_is_logged_once(train):
    source = """
        import harness, mlflow, wandb
        wandb.init(mode="disabled")
        with mlflow.start_run() as own:
            mlflow.log_params({"lr": 1e-05, "version": "1.10", "db": {"password": "hunter2"}})
            mlflow.log_param("layers", [4, 4])
            for step in steps(2):
                harness.log(own=step)
                value = torch.tensor(step / 10, dtype=torch.float64)
                writer.add_scalar("Acc/train", value.float(), step)
                wandb.log({"train/acc": value, "val/acc": value, "own": step})
                mlflow.log_metric("acc", value.item(), step)
                mlflow.log_metrics({"val_acc": value.item(), "other": step})
        report(own=[each.value for each in mlflow.MlflowClient().get_metric_history(own.info.run_id, "acc")])
    """
    job = train(script(WRITER, source), ranks=1, env=OFFLINE)
    assert job.result()["own"] == [0.1, 0.2] and "harness:" not in job.out()
    logged = readings(job.records(0, "metrics"))
    assert {name: len(each) for name, each in logged.items()} == dict.fromkeys(
        ["own", "Acc/train", "val/acc", "other"], 2
    )
    settings = {"lr": 1e-05, "version": "1.10", "db.password": "***", "layers": [4, 4]}
    assert config(job.records(0, "info")) == settings


WANDB, ATTACH = "import wandb\nwandb.init(mode='disabled'{})\n", "import harness\nharness.attach({})\n"
MLFLOW = "import mlflow\nmlflow.start_run({})\n"


@needs("mlflow", "wandb")
@pytest.mark.parametrize(
    ("start", "name"),
    [
        (ATTACH.format("") + WANDB.format(", name='wide net'"), "wide net"),
        (WANDB.format(", name='early'") + ATTACH.format(""), "early"),
        (ATTACH.format("") + WANDB.format("") + "wandb.run.name = 'renamed'\n", "renamed"),
        (ATTACH.format("") + MLFLOW.format("run_name='my-run-1'"), "my-run-1"),
        (MLFLOW.format("run_name='my-run-1'") + ATTACH.format(""), "my-run-1"),
        (MLFLOW.format("") + ATTACH.format("") + WANDB.format(""), None),
        (ATTACH.format("name='bert-250101'") + WANDB.format(", name='other'"), "bert-250101"),
    ],
    ids=["W&B", "W&B first", "renamed", "MLflow", "MLflow first", "made up", "the user's own"],
)
def test_a_name_given_to_a_tool_is_the_runs(train, start, name):
    job = train(script(start, "list(steps(1))"), ranks=1, plain=True, env=OFFLINE)
    (folder,) = {path.parent for path in job.folder.glob("logs/*/rank0.jsonl")}
    assert status(job.folder / "logs", "--run", name or folder.name)["name"] == (name or folder.name)


@needs("wandb")
def test_a_run_that_began_before_the_observer_is_followed(train):
    start = WANDB.format(", config={'width': 8}") + ATTACH.format("name='run'")
    source = "for step in steps(2): wandb.log({'acc': step})"
    job = train(script(start, source), ranks=1, plain=True, env=OFFLINE)
    assert readings(job.records(0, "metrics")) == {"acc": [(1, 1), (2, 2)]}
    assert config(job.records(0, "info")) == {"width": 8}


@needs("tensorboard")
def test_a_process_that_never_trains_holds_a_bounded_number_of_readings(train):
    source = """
        import harness
        harness.attach(name="run")
        from harness.observe import recorder
        for number in range(3000):
            writer.add_scalar("score", number)
            writer.add_scalar(f"sample/{number}", number)
        report(queued=len(recorder.current.log._waiting), began=Path("logs/run/rank0.jsonl").exists())
    """
    job = train(script(WRITER, source), ranks=1, plain=True)
    assert job.result() == {"queued": 0, "began": False}
    logged = readings(job.records(0, "metrics"))
    assert logged["score"] == [(0, 2999)] and len(logged) == 2000
    assert job.out().count("more than 2,000 metrics") == 1


@needs("tensorboard")
def test_an_evaluation_before_a_resumed_runs_first_step_stands_at_the_checkpoints_step(train):
    source = """
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        if resumes := Path("optimizer.pt").exists():
            optimizer.load_state_dict(torch.load("optimizer.pt"))
        writer.add_scalar("val_loss", 1 if resumes else 2)
        for step in range(1 if resumes else 6):
            fit(model, [(X, Y)], 1, optimizer)
            if step == 2:
                torch.save(optimizer.state_dict(), "optimizer.pt")
    """
    source = script(WRITER, ATTACH.format("name='run'"), source)
    job = train(source, ranks=1, plain=True)
    job = train(source, ranks=1, plain=True, folder=job.folder)
    assert readings(job.records(0, "metrics")) == {"val_loss": [(0, 2), (3, 1)]}
    assert status(job.run_dir)["step"] == 4


@needs("tensorboard")
def test_a_fault_costs_one_warning_and_the_tool_still_gets_its_numbers(train):
    source = """
        from harness.observe.trackers import readings
        readings._snapshot = lambda value: {}["planted"]
        for step in steps(3):
            writer.add_scalar("acc", step, step)
        writer.close()
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        report(own=[each.value for each in EventAccumulator("tb").Reload().Scalars("acc")])
    """
    job = train(script(WRITER, source), ranks=1)
    assert job.result()["own"] == job.column("step") == [1, 2, 3]
    warning = "harness: warning: the tensorboard probe failed, and is off from here on: KeyError: 'planted'"
    assert job.out().splitlines() == [warning]


def test_no_tool_is_imported_for_a_script_that_uses_none(train):
    source = "list(steps(1))\nreport(modules={name.partition('.')[0] for name in sys.modules})"
    loaded = train(script(source), ranks=1).result()["modules"]
    assert not loaded & {"wandb", "mlflow", "tensorboard", "lightning", "transformers", "accelerate", "hydra"}


def test_a_module_that_is_still_being_imported_is_patched_when_it_is_whole(tmp_path):
    """As is a framework whose own `import torch` installs the observer."""
    (tmp_path / "tool.py").write_text(
        "from harness.imports import when_imported\n"
        "when_imported({'tool': lambda module: print('patched', module.LAST)})\n"
        "LAST = 1\n"
    )
    job = run(tmp_path, "-c", "import tool; print(type(tool.__spec__).__module__)", command=[sys.executable])
    assert job.output.split() == ["patched", "1", "_frozen_importlib"]


@needs("wandb")
def test_a_call_inside_a_compiled_function(train):
    source = """
        @torch.compile(backend="eager")
        def double(value):
            wandb.log({"inner": value + 1})
            return value * 2
        report(doubled=[double(torch.tensor(float(step))).item() for step in steps(2)])
    """
    job = train(script(WANDB.format(""), source), ranks=1, env=OFFLINE)
    assert readings(job.records(0, "metrics")) == {"inner": [(1, 2), (2, 3)]}
    assert job.result() == {"doubled": [2, 4]} and job.out() == ""


@needs("tensorboard")
def test_writers_that_share_their_tags_are_told_apart_by_their_folders(train):
    source = """
        writers = {name: SummaryWriter(f"tb/{name}") for name in ("val", "train", "ema")}
        for step in steps(2):
            for value, writer in enumerate(writers.values()):
                writer.add_scalar("accuracy", value, step)
    """
    shown = status(train(script(WRITER, source), ranks=1).run_dir)["metrics"]
    assert [shown[name]["last"] for name in ("val/accuracy", "accuracy", "ema/accuracy")] == [0, 1, 2]
