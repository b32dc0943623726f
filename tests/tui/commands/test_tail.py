import gzip
import subprocess

import pytest

from tests import logs
from tests.commands import refused, running, steps_text
from tests.screens import DMON


def test_tail_folds_the_lines_that_ranks_share(dmon, tmp_path):
    logs.write_run(tmp_path / "run", 3)
    for rank in range(3):
        (tmp_path / f"run/rank{rank}.out").write_text("loading\n" + "odd one\n" * (rank == 1) + "done\n")
    assert dmon("tail", "run").out == "[ranks 0-2] loading\n[rank 1] odd one\n[ranks 0-2] done\n"
    assert dmon("tail", "run", "--rank", 1, "-n", 2).out == "odd one\ndone\n"
    assert refused(dmon("tail", "run", "--rank", 3), "no printed output of rank 3")


@pytest.mark.parametrize("prefix", ["{}: ", "[1,{}]<stdout>:", "[rank{}]: "])
def test_tail_tells_ranks_apart_by_a_launchers_prefix(dmon, tmp_path, prefix):
    lines = [(0, "ready"), (1, "ready"), (0, "step 1 loss 2.0"), (1, "step 1 loss 3.0")]
    text = "".join(f"{prefix.format(rank)}{line}\n" for rank, line in lines)
    (tmp_path / "job.out").write_text(text)
    (tmp_path / "old.out.gz").write_bytes(gzip.compress(text.encode()))
    folded = "[ranks 0, 1] ready\n[rank 0] step 1 loss 2.0\n[rank 1] step 1 loss 3.0\n"
    assert dmon("tail", "job.out").out == dmon("tail", "old.out.gz").out == folded
    assert dmon("tail", "job.out", "--rank", 1).out.splitlines() == text.splitlines()[1::2]
    assert refused(dmon("tail", "job.out", "--rank", 2), "rank 2")


def test_tail_does_not_label_a_line_that_names_its_rank(dmon, tmp_path):
    text = steps_text(1, 2, prefix="[rank 0] ")
    (tmp_path / "job.out").write_text(text)
    assert dmon("tail", "job.out").out == text


def test_tail_reads_only_the_end_of_a_huge_file(dmon, tmp_path):
    with (tmp_path / "job.out").open("wb") as file:
        file.write(steps_text(1, 3).encode())
        file.seek(200 << 30)
        file.write(("\n" + steps_text(4, 9)).encode())
    assert dmon("tail", "job.out", "-n", 2).out == steps_text(8, 9)


def test_tail_follows_a_file_that_appears_grows_and_is_replaced(tmp_path):
    log, pipes = tmp_path / "job.out", {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with running(DMON, "tail", log, "-f", **pipes) as tail:
        assert "Waiting for a log" in tail.stderr.readline()
        log.write_text("one\ntw")
        assert tail.stdout.readline() == "one\n"
        with log.open("a") as file:
            file.write("o\n")
        assert tail.stdout.readline() == "two\n"
        (tmp_path / "new").write_text("a longer first line\n")
        (tmp_path / "new").replace(log)
        assert tail.stdout.readline() == "a longer first line\n"
