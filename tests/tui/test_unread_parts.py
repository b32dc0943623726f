"""What cannot be read of a file is named."""

import gzip

import pytest

from tests.commands import refused, steps_text
from tests.tui.reports import runs_of

PACKED = gzip.compress(steps_text(1, 4000, total=9000).encode())
DAMAGED = {
    "cut short": PACKED[:-200],
    "zeroed": PACKED[:-900] + bytes(40) + PACKED[-860:],
    "invalid": PACKED[:-900] + b"\xff" * 40 + PACKED[-860:],
    "checksum": PACKED[:-8] + bytes(4) + PACKED[-4:],
}


@pytest.mark.parametrize("name", ["job.log.gz", "job.txt.gz"])
@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_gzip_file_gives_its_readings_with_a_notice(dmon, tmp_path, name, damage):
    (tmp_path / name).write_bytes(DAMAGED[damage])
    (run,) = runs_of(dmon("status", ".", "--json"))
    assert run["loss"] and "damaged" in run["notices"][0]
    assert "damaged" in dmon("formats", name).out


def test_a_sound_gzip_file_has_no_notice_and_one_without_text_is_refused(dmon, tmp_path):
    (tmp_path / "good.log.gz").write_bytes(PACKED)
    (tmp_path / "bad.log.gz").write_bytes(PACKED[:12])
    assert runs_of(dmon("status", "good.log.gz", "--json"))[0]["notices"] == []
    assert refused(dmon("status", "bad.log.gz"), "cut short")


def test_a_log_of_overlong_lines_is_refused_for_that(dmon, tmp_path):
    (tmp_path / "job.log").write_text(f"step 1 loss 2.0 {'ab ' * 90_000}\n" * 2)
    assert refused(dmon("status", "job.log"), "longer than 256 kB")
    assert "longer than 256 kB" in dmon("wait", "job.log", "--timeout", 0.1).err
