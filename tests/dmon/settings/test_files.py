"""Settings in the files that frameworks write, and whose they are."""

import enum
import json
import os
import pickle
import zipfile
from argparse import Namespace
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from parsers.events import Unreadable
from parsers.settings.trainer import training_arguments
from tests.commands import dmon, steps_text  # noqa: F401
from tests.logs import append, record, write_run

# ruff: noqa: F811

CSV = "step,train_loss\n1,2.5\n2,2.4\n3,2.3\n"
Schedule = enum.Enum("Schedule", {"LINEAR": "linear"})


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def put_arguments(path, pickled):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("training_args/data.pkl", pickled)


def put_state(folder, **fields):
    history = [{"loss": 3 - step / 10, "step": step} for step in (1, 2, 3)]
    put(
        folder / "trainer_state.json",
        json.dumps({"log_history": history, "max_steps": 3, **fields}, indent=2),
    )


@pytest.fixture
def runs(dmon):
    return lambda path=".": {
        run["name"]: run for run in json.loads(dmon("status", path, "--json").out)["runs"]
    }


@pytest.fixture
def only(runs):
    def run(path="."):
        (found,) = runs(path).values()
        return found

    return run


def test_lightnings_tags_are_read_as_plain_values(only, tmp_path):
    hparams = {"lr": 1e-5, "betas": (0.9, 0.99), "data": Path("/d/x"), "net": Namespace(depth=2), "id": "12"}
    put(tmp_path / "version_0/hparams.yaml", yaml.dump(hparams | {"api_key": "abc123", "cls": Namespace}))
    put(tmp_path / "version_0/metrics.csv", CSV)
    assert only()["config"] == {
        "lr": 1e-5,
        "betas": [0.9, 0.99],
        "data": "/d/x",
        "net.depth": 2,
        "id": "12",
        "api_key": "***",
        "cls": "argparse.Namespace",
    }


def test_nothing_that_a_file_names_is_run(only, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    put(tmp_path / "run/hparams.yaml", f"a: !!python/object/apply:os.mkdir [{tmp_path}/ran]\n")
    put_arguments(tmp_path / "run/training_args.bin", pickle.dumps(Namespace(b=Trap(), lr=1)))
    put(tmp_path / "run/metrics.csv", CSV)
    assert only()["config"]["lr"] == 1 and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("level", ["[{}]", "{{<<: [{}]}}"])
def test_aliases_are_not_expanded_without_end(only, tmp_path, level):
    lines = [f"a{n}: &a{n} " + level.format(", ".join([f"*a{n - 1}"] * 30)) for n in range(1, 30)]
    put(tmp_path / "hparams.yaml", "\n".join(["lr: 1e-3", "me: &me [*me]", "a0: &a0 {x: 1}", *lines]))
    put(tmp_path / "metrics.csv", CSV)
    config = only()["config"]
    assert config["lr"] == 0.001 and len(json.dumps(config)) < 1_000_000


@pytest.mark.parametrize(
    ("name", "text", "why"),
    [
        ("hparams.yaml", "lr: [1\nb: 2", "is not valid YAML at line 2"),
        ("hparams.yaml", "[" * 3000, "is not valid YAML"),
        ("hparams.yaml", "- 1", "does not hold names with values"),
        ("hparams.yaml", "#" * 300_000, "is larger than 256 kB"),
        ("training_args.bin", "PK", "does not hold a Trainer's arguments"),
    ],
    ids=range(5),
)
def test_a_damaged_file_gives_a_notice(only, tmp_path, name, text, why):
    put(tmp_path / "run" / name, text)
    put(tmp_path / "run/metrics.csv", CSV)
    run = only()
    assert run["config"] is None and run["notices"] == [f"run/{name} {why}. Its settings are left out."]


def test_hydras_overrides_come_first_and_name_the_config_group(runs, tmp_path):
    put(tmp_path / "0/.hydra/config.yaml", "seed: 1\nmodel:\n  depth: 18\noptim:\n  lr: 0.001\n")
    put(
        tmp_path / "0/.hydra/overrides.yaml",
        "- optim.lr=1e-3\n- +model=resnet\n- ~x=1\n- hydra.verbose=true\n",
    )
    put(tmp_path / "0/train.log", steps_text(1, 5))
    put(tmp_path / "0/tags.log", "dev\n")
    put(tmp_path / "0/csv/version_0/metrics.csv", CSV)
    for run in runs().values():
        assert list(run["config"].items()) == [
            *(("optim.lr", 0.001), ("model", "resnet"), ("seed", 1), ("model.depth", 18))
        ]


@pytest.mark.parametrize("logs", [("a.log", "b.log"), ("a/train.log", "b/train.log")])
def test_one_file_beside_several_runs_is_none_of_theirs(runs, only, tmp_path, logs):
    for name in ("hparams.yaml", ".hydra/config.yaml"):
        put(tmp_path / name, "lr: 1\n")
    for name in logs:
        put(tmp_path / name, steps_text(1, 5))
    assert [run["config"] for run in runs().values()] == [None, None]
    assert only(logs[0])["config"] is None


@pytest.mark.parametrize("protocol", [2, 4])
def test_the_trainers_arguments_are_those_of_its_last_checkpoint(only, tmp_path, protocol):
    for step in (90, 100):
        arguments = Namespace(per_device_train_batch_size=step, kind=Schedule.LINEAR, to=["a"], also=["a"])
        arguments.__dict__.update(hub_token="x", _n_gpu=1, inner=Namespace(on=True), none={})
        folder = tmp_path / f"out/checkpoint-{step}"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Schedule, "__reduce_ex__", lambda self, _: (str, (self.value,)))
            put_arguments(folder / "training_args.bin", pickle.dumps(arguments, protocol))
        put(folder / "config.json", '{"n_layer": 2}')
    put_state(tmp_path / "out", train_batch_size=100)
    assert only()["config"] == {
        "per_device_train_batch_size": 100,
        "kind": "linear",
        "to": ["a"],
        "also": ["a"],
        "hub_token": "***",
        "inner.on": True,
        "none": {},
        "model_config.n_layer": 2,
    }


def test_a_trainers_state_alone_gives_what_it_has(only, tmp_path):
    put_state(tmp_path, train_batch_size=8, trial_params={"learning_rate": 0.1})
    assert only()["config"] == {"learning_rate": 0.1, "train_batch_size": 8, "max_steps": 3}


def test_the_observers_settings_come_first_and_win(only, tmp_path):
    write_run(tmp_path / "run", 1, 3)
    append(tmp_path / "run/rank0.jsonl", record("info", 1, config={"seed": 1, "lr": 2}))
    put(tmp_path / "run/rank0.out", "Namespace(depth=4, lr=1)\n")
    assert list(only()["config"].items()) == [("seed", 1), ("lr", 2), ("depth", 4)]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(0, 150), st.binary(max_size=3))
def test_a_damaged_pickle_is_read_or_refused(tmp_path_factory, at, noise):
    whole = pickle.dumps(Namespace(a=[1, (2, 3)], b={"c": Path("x")}, d={4}), 2)
    put_arguments(path := tmp_path_factory.getbasetemp() / "args.bin", whole[:at] + noise + whole[at + 1 :])
    try:
        assert isinstance(training_arguments(path.read_bytes()), dict)
    except Unreadable as error:
        assert "arguments" in str(error)


@pytest.mark.slow
def test_what_the_real_trainer_writes_agrees(only, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("tensorboard")
    arguments = transformers.TrainingArguments(
        tmp_path / "out",
        learning_rate=3e-4,
        max_steps=3,
        logging_steps=1,
        report_to="tensorboard",
        use_cpu=True,
    )
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, n_positions=4)
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
    model = transformers.GPT2LMHeadModel(config)
    with pytest.MonkeyPatch.context() as patch, (tmp_path / "job.out").open("w") as printed:
        patch.setattr("sys.stdout", printed)
        print(arguments)
        transformers.Trainer(model, arguments, train_dataset=rows).train()
    (events,) = tmp_path.rglob("*tfevents*")
    for path in (events, "out/checkpoint-3/trainer_state.json", "job.out"):
        found = only(path)["config"]
        assert (found["learning_rate"], found["max_steps"], found["bf16"]) == (3e-4, 3, False)
        assert path == "job.out" or found["model_config.n_embd"] == 8
