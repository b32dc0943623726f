import csv
import io
import json
import math
import subprocess
from pathlib import Path

import pytest

from tests import logs
from tests.commands import running
from tests.screens import DMON


def test_export_gives_every_reading_and_no_formula(dmon, tmp_path):
    def change(rank, step):
        return {"loss": math.nan if step == 2 else -0.5, "metrics": {"=cmd()": 1, " @x": 2, 'a,"b"\n+1': 3}}

    logs.write_run(tmp_path / "+run", 2, 3, change=change)
    logs.write_run(tmp_path / "+run", 2, 3, first=3, began=logs.T0 + 10)
    header, *rows = csv.reader(io.StringIO(dmon("export", "+run").out))
    assert header == ["run", "attempt", "rank", "step", "time", "metric", "value"]
    assert ["'+run", "0", "1", "2", str(logs.T0 + 2), "loss", "nan"] in rows
    assert ["'+run", "0", "0", "1", str(logs.T0 + 1), "loss", "-0.5"] in rows
    assert [row[1] for row in rows if row[2:4] == ["0", "3"] and row[5] == "loss"] == ["0", "1"]
    assert {"'=cmd()", "' @x", 'a,"b" +1'} < {row[5] for row in rows}
    lines = dmon("export", "+run", "--format", "jsonl").out.splitlines()
    records = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert len(records) == len(rows) and all(list(each) == header for each in records)
    assert {"nan", -0.5} < {each["value"] for each in records if each["metric"] == "loss"}


def test_export_of_a_sweep_has_one_header(dmon, sweep):
    names = [line.partition(",")[0] for line in dmon("export").out.splitlines()]
    assert names.count("run") == 1 and set(names) == {"run", "slow", "fast", "broken"}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_export_to_a_full_disk_says_so(sweep, tmp_path):
    with (
        Path("/dev/full").open("w") as full,
        running(DMON, "export", tmp_path, stdout=full, stderr=subprocess.PIPE) as export,
    ):
        assert (export.stderr.read(), export.wait()) == ("dmon: No space left on device.\n", 2)
