"""The run's config holds the script's own arguments, with no secret and within bounds."""

import json
import sys

import pytest

from tests.harness.jobs import run, write_script
from tests.harness.tools import STEPS, config, needs

PARSE = """
import argparse, enum
class Kind(enum.Enum):
    WIDE = "wide"
parser = argparse.ArgumentParser()
parser.add_argument("batch", type=int)
parser.add_argument("--out", type=Path, default="out")
parser.add_argument("--token", dest="hub")
parser.set_defaults(kind=Kind.WIDE, dtype=torch.bfloat16, resume=None, run=print, clip=[float("inf")])
args = parser.parse_args()
"""
ATTACH = "import harness\nharness.attach(name='run')\n"


@pytest.mark.parametrize("source", [ATTACH + PARSE, PARSE + ATTACH], ids=["parsed later", "parsed first"])
def test_the_scripts_arguments(train, source):
    job = train(f"{STEPS}{source}list(steps(1))", 4, "--token", "abc123xyz", ranks=1, plain=True)
    assert config(job.records(0, "info")) == {
        "batch": 4,
        "out": "out",
        "hub": "***",
        "kind": "wide",
        "dtype": "torch.bfloat16",
        "resume": None,
        "clip": ["inf"],
    }


def test_a_librarys_own_parser_is_not_the_scripts(train):
    source = "from torch.distributed.run import parse_args\nparse_args(['other.py'])\nlist(steps(1))"
    assert config(train(STEPS + source, ranks=1).records(0, "info")) == {}


def test_secrets_are_masked_at_any_depth_and_the_size_is_bounded(train):
    source = """
import argparse
parser = argparse.ArgumentParser()
parser.set_defaults(
    max_tokens=8, use_auth_token=True, credentials={"user": "SECRET"}, db="postgres://me:SECRET@db/runs",
    stores=[{"name": "s3", "secretKey": "SECRET"}], command=["sync", "--password", "SECRET"],
    header="Bearer SECRET", copy="SECRET-12345", api_key="SECRET-12345",
    note="x " * 140 + "hf_" + "SECRET" * 9,
    prompt="word " * 10**6, weights=list(range(10**6)), nested=[[list(range(99))] * 99] * 99,
    many={f"layer{number}": number for number in range(10**5)},
)
parser.parse_args([])
list(steps(1))
"""
    settings = config(train(STEPS + source, ranks=1).records(0, "info"))
    assert "SECRET" not in (text := json.dumps(settings)) and len(text) < 30_000 and len(settings) == 1000
    assert (settings["max_tokens"], settings["use_auth_token"]) == (8, True)
    assert settings["stores"] == [{"name": "s3", "secretKey": "***"}]


@pytest.mark.slow
def test_a_spawned_rank_logs_the_arguments_that_its_parent_parsed(tmp_path):
    source = """
        import argparse, torch, harness
        harness.attach(name="run")
        def work(rank, args):
            weight = torch.ones(1, requires_grad=True)
            optimizer = torch.optim.SGD([weight], args.lr)
            weight.sum().backward()
            optimizer.step()
        if __name__ == "__main__":
            parser = argparse.ArgumentParser()
            parser.add_argument("--lr", type=float, default=0.5)
            torch.multiprocessing.spawn(work, args=(parser.parse_args(),))
    """
    job = run(tmp_path, write_script(tmp_path, source), command=[sys.executable])
    assert config(job.records(0, "info")) == {"lr": 0.5} and len(job.steps()) == 1


@needs("hydra")
def test_hydras_configuration(tmp_path):
    (tmp_path / "base.yaml").write_text(
        "model: {width: 8, sizes: [1, 2]}\nhome: ${oc.env:HOME}\nlater: ???\n"
    )
    source = """
        import hydra
        @hydra.main(config_path=".", config_name="base", version_base=None)
        def main(cfg): ...
        main()
    """
    job = run(tmp_path, "--observe", write_script(tmp_path, source), "model.width=16")
    settings = {"model.width": 16, "model.sizes": [1, 2], "home": "${oc.env:HOME}", "later": "???"}
    assert config(job.records(0, "info")) == settings


CLICK = """
import click
@click.command()
@click.option("--lr", type=float)
@click.option("--eos-token", default="</s>")
def main(lr, eos_token): list(steps(1))
main(["--lr", "0.3"], standalone_mode=False)
"""
FIRE = """
import fire
def main(lr, eos_token="</s>"): list(steps(1))
fire.Fire(main, ["--lr", "0.3"])
"""


@pytest.mark.parametrize(
    "source",
    [pytest.param(CLICK, marks=needs("click")), pytest.param(FIRE, marks=needs("fire"))],
    ids=["click", "fire"],
)
def test_the_arguments_of_a_function(train, source):
    job = train(f"{STEPS}{ATTACH}{source}", ranks=1, plain=True)
    assert config(job.records(0, "info")) == {"lr": 0.3, "eos_token": "</s>"}
