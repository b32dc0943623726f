# ruff: noqa: F811
"""All that release 0.1.0 offered on the `dmon` command line is still there.

The lists are that release's. Additions pass; never edit a list to let a removal or a rename pass.
"""

import csv
import json
import os
import time
from collections import defaultdict
from pathlib import Path

import pytest

from tests.commands import dmon, installed  # noqa: F401

SAMPLES = Path(__file__).parents[2] / "sample_logs"
SCENARIOS = ("healthy", "straggler", "hang", "crash", "restart")

QUERY_FLAGS = ("--run gpt", "--job 7", "--hang-after 600", r"--pattern J=(?P<j>\d+) --pattern K=(?P<k>\d+)")
# For each command that takes a PATH, its other flags. "" is `dmon` itself. --follow has its own test.
FLAGS = {
    "": ("--ascii", "--version"),
    "status": ("--json", "--at 2"),
    "replay": ("--speed 2.5", "--at 2", "--ascii"),
    "compare": ("--json",),
    "tail": ("--rank 0", "-n 2", "--lines 2"),
    "export": ("--format csv", "--format jsonl"),
    "wait": ("--timeout 600", "--on-alert :"),
    "stop": ("--yes",),
    "formats": ("-n 2", "--lines 2"),
}
TAKE_SEVERAL_PATHS = ("", "status", "compare", "export", "formats")

# Any field may also be null. A float may be written as a whole number.
SUMMARY = {"points": int, "first": float, "last": float, "min": float, "max": float}
GPU = {
    "host": str,
    "index": int,
    "uuid": str,
    "name": str,
    "used_bytes": float,
    "total_bytes": float,
    "util_pct": float,
    "temp_c": float,
    "power_w": float,
    "ecc_errors": float,
    "throttle": [str],
}
RANK = {
    "rank": int,
    "host": str,
    "state": str,
    "step": int,
    "loss": SUMMARY,
    "tokens_per_s": float,
    "vram_bytes": int,
    "ram_bytes": float,
    "gpu": GPU,
}
DIAGNOSIS = {
    "cause": str,
    "rank": int,
    "host": str,
    "message": str,
    "advice": str,
    "evidence": [{"file": str, "line": int, "text": str}],
}
RUN = {
    "name": str,
    "path": str,
    "format": str,
    "state": str,
    "job_id": str,
    "world_size": int,
    "step": int,
    "step_unit": str,
    "total_steps": int,
    "eta_s": float,
    "quiet_s": float,
    "attempts": int,
    "steps_lost": int,
    "goodput": float,
    "loss": SUMMARY,
    "eval_loss": SUMMARY,
    "tokens_per_s": float,
    "tokens_per_s_per_device": float,
    "ranks": [RANK],
    "alerts": [{"kind": str, "rank": int, "step": int, "end_step": int, "message": str}],
    "diagnosis": DIAGNOSIS,
    "bad_lines": int,
    "notices": [str],
}
COMPARED_RUN = RUN | {"speedup": float, "scaling_efficiency": float, "common_step": int, "common_loss": float}

EXPORT_COLUMNS = ["run", "attempt", "rank", "step", "time", "metric", "value"]
EXPORT_METRICS = {"loss", "lr", "grad_norm", "tokens", "samples", "step_s", "data_s", "wait_s", "eval_loss"}
EXPORT_METRICS |= {"ram_bytes", "vram_bytes", "gpu/temp_c"}
ALERT_FIELDS = ("kind", "message", "text", "run", "state", "rank", "host", "step", "end_step")


def write_run(folder, end=None, ago_s=0):
    """Twenty steps of one rank on a GPU, the last of them `ago_s` ago, in version 1 of the log format."""
    began = time.time() - ago_s - 20
    start = {"v": 1, "rank": 0, "world_size": 1, "host": "node01", "pid": 1000, "gpu_uuid": "GPU-a"}
    step = {"loss": 2.5, "tokens": 4096, "step_s": 1.0, "vram_bytes": 2**30}
    gpu = {"index": 0, "uuid": "GPU-a", "name": "H100", "used_bytes": 2**31, "total_bytes": 2**36}
    gpu |= {"util_pct": 97, "temp_c": 61, "power_w": 500.5, "ecc_errors": 0, "throttle": ["power"]}
    records = [
        {"event": "start", "time": began, "job_id": "7", "total_steps": 100, **start},
        *({"event": "step", "time": began + n, "step": n, **step} for n in range(1, 21)),
        {"event": "gpu", "time": began + 20, **gpu},
        *([{"event": "end", "time": began + 20, "status": end}] if end else []),
    ]
    folder.mkdir(parents=True)
    (folder / "rank0.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / "rank0.out").write_text("loading\n")
    for file in folder.iterdir():
        os.utime(file, (began + 20, began + 20))


def only_run(done):
    assert done.code == 0, done.err
    (run,) = json.loads(done.out)["runs"]
    return run


def assert_has_shape(values, shape, where):
    """Every one of the values fits the shape or is null, and at least one is not null."""
    values = [value for value in values if value is not None]
    assert values, f"{where} never has a value"
    kind = shape if isinstance(shape, type) else type(shape)
    assert {type(value) for value in values} <= ({int, float} if kind is float else {kind}), where
    if kind is list:
        assert_has_shape([item for value in values for item in value], shape[0], f"{where}[]")
    elif kind is dict:
        for name, inner in shape.items():
            assert all(name in value for value in values), f"{where}.{name} is gone"
            assert_has_shape([value[name] for value in values], inner, f"{where}.{name}")


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_takes_its_paths_and_flags(dmon, tmp_path, command):
    write_run(tmp_path / "logs/gpt", end="finished", ago_s=3600)
    words = command.split()
    # `stop` refuses a run that has ended. An unknown flag would give it another message.
    without_path = dmon(*words)
    assert without_path.code == (2 if command == "stop" else 0), without_path.err
    lines = [f"logs {flag}" for flag in (*QUERY_FLAGS, *FLAGS[command])]
    for line in lines + ["logs logs/gpt"] * (command in TAKE_SEVERAL_PATHS):
        done = dmon(*words, *line.split())
        assert (done.code, done.err) == (without_path.code, without_path.err), line


@pytest.mark.parametrize("command", [*FLAGS, "demo", "record"])
@pytest.mark.parametrize("flag", ["-h", "--help"])
def test_a_command_has_help(dmon, command, flag):
    done = dmon(*command.split(), flag)
    assert done.code == 0 and done.out.startswith(f"usage: dmon {command}")


@pytest.mark.parametrize("flag", ["-f", "--follow"])
def test_tail_follows_standard_input(flag):
    done = installed("tail", "-", flag, stdin="step 1 loss 2.5")
    assert (done.code, done.out) == (0, "step 1 loss 2.5\n")


@pytest.mark.parametrize("scenario", ["", *SCENARIOS])
def test_demo_has_its_scenarios_and_flags(dmon, scenario):
    done = dmon("demo", *scenario.split(), "--speed", 2.5, "--at", 2, "--ascii")
    assert done.code == 0 and (scenario or "healthy") in done.out


def test_record_takes_a_folder_and_an_interval(dmon, tmp_path):
    # A file in the folder's place ends the command at once, with a GPU or without.
    (tmp_path / "taken").touch()
    assert dmon("record", "taken", "--every", 0.5) == dmon("record", "taken") != dmon("record")


def test_exit_codes(dmon, tmp_path):
    for end in ("finished", "failed", "stopped"):
        write_run(tmp_path / end, end=end, ago_s=3600)
    write_run(tmp_path / "running")
    assert dmon("status", "failed").code == dmon("wait", "finished").code == 0
    assert dmon("wait", "failed").code == dmon("wait", "stopped").code == 1
    assert dmon("status", "missing").code == dmon("status", "--no-such-flag").code == 2
    write_run(tmp_path / "silent", ago_s=3600)
    assert dmon("wait", "silent").code == 3
    assert dmon("wait", "running", "--timeout", 0.01, "--hang-after", 3600).code == 4


@pytest.mark.parametrize(("command", "run"), [("status", RUN), ("compare", COMPARED_RUN)])
def test_json_has_its_fields_with_their_types(dmon, tmp_path, command, run):
    write_run(tmp_path / "running")
    # A line that is too long gives a notice.
    (tmp_path / "text.log").write_text("step 1 loss 2.5\n" + "x" * 1_000_000 + "\nstep 2 loss 2.5\n")
    paths = ("running", "text.log", SAMPLES / "crash", SAMPLES / "straggler")
    documents = [json.loads(dmon(command, path, "--json", "--hang-after", 3600).out) for path in paths]
    assert_has_shape(documents, {"v": int, "runs": [run]}, command)
    assert {document["v"] for document in documents} == {1}
    states = [document["runs"][0]["state"] for document in documents]
    assert states == ["running", "running", "failed", "finished"]


def test_export_has_its_columns_and_metrics(dmon, tmp_path):
    write_run(tmp_path / "gpt")
    header, *rows = csv.reader(dmon("export", "gpt", SAMPLES / "healthy").out.splitlines())
    assert header[: len(EXPORT_COLUMNS)] == EXPORT_COLUMNS
    assert {row[header.index("metric")] for row in rows} >= EXPORT_METRICS
    records = map(json.loads, dmon("export", "gpt", "--format", "jsonl").out.splitlines())
    shape = dict(zip(EXPORT_COLUMNS, (str, int, int, int, float, str, float), strict=True))
    assert_has_shape(records, shape, "export")


def test_on_alert_gets_its_json_and_its_variables(dmon, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    assert dmon("wait", SAMPLES / "straggler", "--on-alert", "env > variables; cat > alert").code == 0
    alert = json.loads((tmp_path / "alert").read_text())
    variables = (tmp_path / "variables").read_text().splitlines()
    for name in ALERT_FIELDS:
        assert f"DMON_ALERT_{name.upper()}={alert[name]}" in variables
    assert (alert["kind"], alert["run"], alert["rank"], alert["host"]) == (
        "straggler",
        "straggler",
        3,
        "node01",
    )


def test_a_patterns_groups_keep_their_meanings(dmon, tmp_path):
    groups = {"rank": 1, "step": 7, "total": 90, "loss": 2.5, "eval_loss": 3.5, "lr": 0.125, "grad_norm": 1.5}
    groups |= {"tokens_per_s": 800, "tokens_per_s_per_device": 400, "step_s": 0.5, "vram_bytes": 4096}
    (tmp_path / "a.log").write_text("@" + ";".join(map(str, groups.values())) + "\n")
    pattern = "@" + ";".join(f"(?P<{name}>[^;]+)" for name in groups)
    run = only_run(dmon("status", "a.log", "--json", "--pattern", pattern))
    assert (run["step"], run["total_steps"], run["loss"]["last"], run["eval_loss"]["last"]) == (
        7,
        90,
        2.5,
        3.5,
    )
    assert (run["tokens_per_s"], run["tokens_per_s_per_device"]) == (800, 400)
    assert (run["ranks"][-1]["rank"], run["ranks"][-1]["vram_bytes"]) == (1, 4096)
    exported = defaultdict(list)
    for row in csv.DictReader(dmon("export", "a.log", "--pattern", pattern).out.splitlines()):
        exported[row["metric"]].append(float(row["value"]))
    assert [exported[name] for name in ("lr", "grad_norm", "step_s")] == [[0.125], [1.5], [0.5]]

    (tmp_path / "b.log").write_text("@1;2.5\n@2;2.25\n")
    run = only_run(dmon("status", "b.log", "--json", "--pattern", "@(?P<epoch>.);(?P<loss>.+)"))
    assert (run["step_unit"], run["step"]) == ("epoch", 2)


@pytest.mark.parametrize("folder", ["project/logs", "project", "."])
def test_dmon_toml_has_its_keys_and_its_places(dmon, tmp_path, folder):
    logs = tmp_path / "project/logs"
    logs.mkdir(parents=True)
    (logs / "own.log").write_text("@7 J<2.5>\n")
    (logs / "picotron.log").write_text("[rank 0] Step: 4 | Loss: 2.5000 | Global batch size: 1.02K\n")
    settings = tmp_path / folder / "dmon.toml"
    settings.write_text("patterns = ['@(?P<step>.) J<(?P<loss>.+)>']\n")
    assert only_run(dmon("status", logs / "own.log", "--json"))["step"] == 7
    for named, format_name in (("true", "picotron"), ("false", "text")):
        settings.write_text(f"named_formats = {named}\n")
        assert only_run(dmon("status", logs / "picotron.log", "--json"))["format"] == format_name
