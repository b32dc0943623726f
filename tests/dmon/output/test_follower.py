import gzip
import shutil

import pytest

from dmon.discovery.find import discover
from dmon.output import Follower, OutputFile, output_files


@pytest.fixture(params=["folder", "file"])
def new_lines(request, tmp_path):
    follower = Follower(None, 10, whole_lines=True)

    def read():
        named = [OutputFile(tmp_path / "job.log", None)]
        files = named if request.param == "file" else output_files(discover(tmp_path).runs[0])
        return [line for _, lines in follower.read(files) for line in lines]

    return read


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def test_renamed_files_give_each_line_once(tmp_path, new_lines):
    (log := tmp_path / "job.log").write_text("a\n")
    assert new_lines() == ["a"]
    append(log, "b\n")
    log.rename(old := tmp_path / "job.log.1")
    assert new_lines() == ["b"]
    append(old, "c\n")
    log.write_text("a\n")
    assert new_lines() == ["c", "a"]
    append(log, "d\n")
    old.rename(tmp_path / "job.log.2")
    log.rename(old)
    log.write_text("e\n")
    assert (new_lines(), new_lines()) == (["d", "e"], [])


@pytest.mark.parametrize("hole", [0, 200_000])
def test_a_file_that_is_copied_and_truncated_gives_each_line_once(tmp_path, new_lines, hole):
    (log := tmp_path / "job.log").write_text("a\nb\n")
    assert new_lines() == ["a", "b"]
    (tmp_path / "job.log.1").write_text("a\n")
    assert new_lines() == []
    append(log, "c\n")
    shutil.copy(log, tmp_path / "job.log.1")
    log.write_text("\0" * hole + "longer than before\n")
    assert (new_lines(), new_lines()) == (["c", "longer than before"], [])


def test_lines_between_a_copy_and_the_truncation_come_once(tmp_path, new_lines):
    (log := tmp_path / "job.log").write_text("a\n")
    assert new_lines() == ["a"]
    append(log, "b\n")
    shutil.copy(log, tmp_path / "job.log.1")
    assert new_lines() == ["b"]


def test_a_rotated_file_that_is_compressed_is_not_given_again(tmp_path, new_lines):
    (old := tmp_path / "job.log.1").write_text("a\n")
    (tmp_path / "job.log").write_text("b\n")
    assert new_lines()[-1] == "b"
    (tmp_path / "job.log.2.gz").write_bytes(gzip.compress(old.read_bytes()))
    old.unlink()
    assert new_lines() == []


def test_a_file_that_is_renamed_with_a_date_before_its_ending_gives_each_line_once(tmp_path, new_lines):
    (log := tmp_path / "job.log").write_text("a\n")
    assert new_lines() == ["a"]
    for day in "12":
        append(log, f"old {day}\n")
        log.rename(tmp_path / f"job.2024-05-0{day}_09-30-00_000123.log")
        log.write_text(f"new {day}\n")
        assert (new_lines(), new_lines()) == ([f"old {day}", f"new {day}"], [])


def test_a_dated_log_that_was_never_rotated_is_followed(tmp_path):
    follower = Follower(None, 10, whole_lines=True)
    files = [OutputFile(log := tmp_path / "job.2024-05-01.log", None)]
    for line in "ab":
        append(log, f"{line}\n")
        assert follower.read(files) == [(None, [line])]
