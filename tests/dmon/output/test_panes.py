import random
import re

import pytest

from dmon.output import file_pane
from dmon.output.file_pane import FilePane
from dmon.output.files import OutputFile
from dmon.output.folded_pane import FoldedPane, fold


def pane_of(tmp_path, data, only_rank=None, **ends):
    (tmp_path / "job.out").write_bytes(data)
    return FilePane(OutputFile(tmp_path / "job.out", None, **ends), only_rank)


def texts(lines):
    return [line.text for line in lines]


def folded(*files):
    return [(line.ranks, line.text) for line in fold(files)]


@pytest.mark.parametrize("seed", range(20))
def test_paging_and_searching_agree_with_the_whole_file(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(file_pane, "BLOCK_BYTES", 64)
    monkeypatch.setattr(file_pane, "SEARCH_BYTES", 100)
    monkeypatch.setattr(file_pane, "_line_counts", lambda *_: [(0, 0)])
    chance = random.Random(seed)
    lines = ["".join(chance.choices(["ab", "é", "Error", " "], k=chance.randrange(8))) for _ in range(80)]
    pane = pane_of(tmp_path, ("\n".join([*lines, "end"]) + "\n" * (seed % 2)).encode())
    whole = pane.after(0, 1000)
    assert texts(whole) == [*lines, "end"] and pane.before(pane.end, 1000) == whole
    hits = [line.start for line in whole if "Error" in line.text]
    for number, line in enumerate(whole):
        assert pane.start_of_line(number + 1) == line.start
        assert pane.before(line.start, 3) == whole[max(number - 3, 0) : number]
        later, earlier = [at for at in hits if at >= line.start], [at for at in hits if at < line.start]
        assert pane.find(re.compile(b"error"), line.start) == min(later, default=None)
        assert pane.find(re.compile(b"error"), line.start, backwards=True) == max(earlier, default=None)


def test_lines_show_as_a_terminal_would_leave_them(tmp_path):
    pane = pane_of(tmp_path, b"\xef\xbb\xbfone\r\n1: 10%\r50%\r100%\r\n\xff\0!")
    assert texts(pane.after(0, 9)) == ["one", "1: 100%", "\ufffd!"]


def test_a_line_longer_than_a_block_loses_nothing(tmp_path):
    pane = pane_of(tmp_path, b"a\n" + b"x" * 200_000 + b"\nb\n")
    for lines in (pane.after(0, 99), pane.before(pane.end, 99)):
        assert "".join(texts(lines)) == "a" + "x" * 200_000 + "b"


def test_one_rank_of_a_shared_file(tmp_path):
    pane = pane_of(tmp_path, b"0: error a\n1: fine\n1: error b\n0: last\n", only_rank=1)
    assert texts(pane.before(pane.end, 9)) == ["1: fine", "1: error b"]
    assert pane.find(re.compile(b"error"), 0) == 19


def test_a_replay_shows_the_file_as_it_stood(tmp_path):
    assert texts(pane_of(tmp_path, b"a\nb\nc\n", until_line=2).after(0, 9)) == ["a", "b"]
    assert texts(pane_of(tmp_path, b"a\nb\nc\n", until_byte=2).after(0, 9)) == ["a"]


def test_a_line_that_a_rank_repeats_is_not_folded_into_itself():
    assert folded((0, ["x", "x"]), (1, ["x"])) == [((0, 1), "x"), ((0,), "x")]


def test_tracebacks_fold_whole_or_not_at_all():
    victim = ["Traceback (most recent call last):", '  File "t.py"', "    wait()", "RuntimeError: peer"]
    culprit = ["Traceback (most recent call last):", '  File "t.py"', "    read()", "KeyError: 'a'"]
    expected = [((0, 2), line) for line in victim] + [((1,), line) for line in culprit]
    assert folded((0, victim), (1, culprit), (2, victim)) == expected
    assert [ranks for ranks, _ in folded((0, victim[1:]), (1, ["a", "b"]))] == [(0,)] * 3 + [(1,)] * 2
    together = zip(victim, culprit, victim, strict=True)
    shuffled = [f"{rank}: {line}" for lines in together for rank, line in enumerate(lines)]
    assert folded((None, shuffled)) == expected


def test_a_jobs_two_streams_are_not_shuffled_together():
    assert [text for _, text in folded((None, ["a", "", "b"]), (None, ["x", "", "y"]))] == [
        *"a",
        "",
        *"bx",
        "",
        "y",
    ]


def test_the_folded_pane_holds_each_files_end_and_says_that_it_is_truncated(tmp_path):
    files = [OutputFile(tmp_path / f"rank{rank}.out", rank) for rank in range(3)]
    for file in files[:2]:
        file.path.write_text("".join(f"Line {n}\n" for n in range(500)))
    pane = FoldedPane(files, most_lines=300)
    assert pane.truncated and pane.end == 100
    assert [(line.ranks, line.text) for line in pane.before(pane.end, 1)] == [((0, 1), "Line 499")]
    assert pane.find(re.compile(b"line 410"), 0) == 10
    assert pane.find(re.compile(b"line 410"), 10, backwards=True) is None
