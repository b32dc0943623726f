"""Settings that a script prints."""

import enum
import gzip
import json
import pprint
from argparse import Namespace
from pathlib import PosixPath

import pytest

from tests.commands import dmon, steps_text  # noqa: F401

# ruff: noqa: F811

Mode = enum.Enum("Mode", {"fast": "quick"})
GIVEN = {"lr": 3e-4, "data": PosixPath("/d/x"), "mode": Mode.fast, "betas": (0.9, 0.95), "resume": None}
GIVEN |= {"note": "it's a (long, odd] text " * 5, "model": {"layers": 2, "tied": True}, "epochs": 3}
READ = {"lr": 3e-4, "data": "/d/x", "mode": "quick", "betas": [0.9, 0.95], "resume": None}
READ |= {"note": GIVEN["note"], "model.layers": 2, "model.tied": True, "epochs": 3}
LOGGER = "[2025-03-01 10:00:00,123][__main__][INFO] - "
PRINTS = {
    "namespace": repr(Namespace(**GIVEN)),
    "logged namespace": f"{LOGGER}Running with {Namespace(**GIVEN)}",
    "dict": repr(GIVEN),
    "titled dict": f"{LOGGER}config: {GIVEN}",
    "pprint": pprint.pformat(GIVEN, width=50),
    "logged pprint": LOGGER + pprint.pformat(GIVEN, width=50, indent=4),
    "json": "args:\n" + json.dumps(READ, indent=2),
    "dataclass": repr(Namespace(**GIVEN)).replace("Namespace", "TrainConfig"),
}


@pytest.fixture
def read(dmon, tmp_path):
    def run(head, steps=None):
        (tmp_path / "job.out").write_text(f"{head}\n{steps or steps_text(1, 5)}")
        return json.loads(dmon("status", "job.out", "--json").out)["runs"][0]

    return run


@pytest.mark.parametrize("form", PRINTS)
def test_each_form_gives_the_settings_and_no_reading(read, form):
    run = read(PRINTS[form])
    assert run["config"] == READ
    assert list(run["metrics"]) == ["loss"] and run["loss"]["points"] == 5


@pytest.mark.parametrize("prefix", ["{}: ", "[rank{}]:", "[default{}]:"])
def test_ranks_whose_lines_alternate_give_the_first_ones_settings(read, prefix):
    prints = [pprint.pformat(GIVEN | {"local_rank": rank}, width=50).splitlines() for rank in (0, 1)]
    lines = [
        prefix.format(rank) + line for both in zip(*prints, strict=True) for rank, line in enumerate(both)
    ]
    assert read("\n".join(lines), steps_text(1, 5, prefix=prefix.format(0)))["config"] == READ | {
        "local_rank": 0
    }


def test_objects_are_read_as_far_as_they_are_settings(read):
    run = read(
        "Namespace(device=device(type='cuda', index=1), dtype=torch.bfloat16, act=<function gelu at 0x7f01>,"
        " limit=inf, tag='007', inner=Namespace(a=[]), hf_token='abc123def', url='x?t=abc123def')"
    )
    assert run["config"] == {
        "device": "cuda:1",
        "dtype": "torch.bfloat16",
        "act": "<function gelu>",
        "limit": "inf",
        "tag": "007",
        "inner.a": [],
        "hf_token": "***",
        "url": "x?t=***",
    }


def test_the_trainers_block_and_megatrons_list(read):
    block = f"{LOGGER}parameters TrainingArguments(\nlearning_rate=2e-05,\nrun_name=Al's (run,\nfsdp=[],\n)"
    assert read(block)["config"] == {"learning_rate": 2e-5, "run_name": "Al's (run", "fsdp": []}
    dotted = "------ arguments ------\n  lr ......... 0.0001\n  bf16 ....... True\n--- end of arguments ---"
    assert read(dotted)["config"] == {"lr": 1e-4, "bf16": True}


@pytest.mark.parametrize(
    "head",
    [
        "{'eval_loss': 2.5, 'lr': 0.001, 'batch_size': 8}",
        "{'step': 0, 'lr': 0.001}",
        "{'cat': 0, 'dog': 1}",
        'Model config GPT2Config {\n  "n_layer": 2,\n  "dropout": 0.1\n}',
        "    args = Namespace(lr=lr, seed=seed)",
        "Namespace(lr=0.1, seed=",
        "wandb.init({'lr': lr, 'seed': seed})",
        "{'lr': " + "[" * 5000,
    ],
)
def test_other_prints_are_no_settings(read, head):
    assert read(head)["config"] is None


def test_what_is_printed_after_the_first_step_is_no_setting(read):
    assert read("", steps_text(1, 5) + "{'model': 'judge', 'seed': 1}\n")["config"] is None


@pytest.mark.parametrize(
    "line",
    [
        "{'lr': 0.001, 'batch_size': 32, 'epochs': 10}",
        "{'lr': 0.001, 'batch_size': 32, 'epoch': 10, 'seed': 1}",
        "AttributeDict({'lr': 0.001, 'batch_size': 32})",
        "{'learning_rate': 0.001, 'max_steps': 100, 'weight_decay': 0.1, 'aux_loss_weight': 0.5}",
        '{"lr": 0.001, "batch_size": 32, "loss": "mse"}',
    ],
)
def test_a_dict_of_numbers_gives_no_readings(read, line):
    run = read(line)
    assert run["config"] and list(run["metrics"]) == ["loss"] and run["loss"]["points"] == 5


def test_a_compressed_log_has_its_settings(dmon, tmp_path):
    (tmp_path / "job.out.gz").write_bytes(gzip.compress(f"Namespace(lr=1)\n{steps_text(1, 5)}".encode()))
    assert json.loads(dmon("status", ".", "--json").out)["runs"][0]["config"] == {"lr": 1}
