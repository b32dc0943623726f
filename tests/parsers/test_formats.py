from pathlib import Path

import pytest

from parsers.formats import FORMATS
from parsers.text.line.patterns import BadPattern, compile_pattern
from tests.parsers.reading import read


@pytest.mark.parametrize("named", FORMATS, ids=lambda named: named.name)
@pytest.mark.parametrize("prefix", ["", "0: "])
def test_a_format_reads_its_own_sample(named, prefix):
    log = read("".join(f"{prefix}{line}\n" for line in named.sample.split("\n")))
    assert log.facts["format"] == named.name
    assert {name: log.last(name) for name in named.gives} == pytest.approx(named.gives)


def test_the_manual_lists_every_format():
    manual = (Path(__file__).parents[2] / "docs/formats.md").read_text()
    assert [named.name for named in FORMATS if f"`{named.name}`" not in manual] == []


def test_one_devices_rate_is_never_the_jobs():
    sample = next(named.sample for named in FORMATS if named.name == "torchtitan")
    assert read(sample).last("tokens_per_s") is None


def test_a_pattern_reads_what_nothing_else_can_and_wins():
    text = "step 1 loss 99.0\nr1 @5 of 80 J<2.5> q<7>\nr1 @6 of 80 J<nan?> q<8>\n"
    text += "r1 @7 of 80 J<1.5> q<9>\nval loss 3.0\n"
    log = read(
        text, patterns=(r"r(?P<rank>\d) @(?P<step>\d+) of (?P<total>\d+) J<(?P<loss>[\d.]+)> q<(?<q>\d)>",)
    )
    assert (log.get(rank=1), log.get("q"), log.last("eval_loss")) == ({5: 2.5, 7: 1.5}, {5: 7, 7: 9}, 3.0)
    assert (log.ranks(), log.facts["format"], log.facts["total_steps"]) == ([1], "pattern", 80)


def test_a_pattern_without_a_loss_adds_to_the_general_reader():
    log = read("step 1 loss 2.0 <<512>>\n", patterns=(r"<<(?P<tokens_per_s>\d+)>>",))
    assert (log.get(), log.get("tokens_per_s")) == ({1: 2.0}, {1: 512})


@pytest.mark.parametrize(
    ("pattern", "words"), [("(", "not a regular expression"), (r"loss (\S+)", "names no reading")]
)
def test_a_bad_pattern_is_refused_with_the_reason(pattern, words):
    with pytest.raises(BadPattern, match=words):
        compile_pattern(pattern)


def test_a_pattern_that_backtracks_is_dropped_with_a_notice():
    log = read(("a" * 60 + "!\n") * 500 + "step 1 loss 2.0\n", patterns=(r"(?P<x>(a|aa)+)$",))
    assert log.get() == {1: 2.0} and "backtracks" in log.notices.pop()


def test_megatron_goes_on_counting_while_it_prints_no_loss():
    line = " iteration {}/ 99 | consumed samples: 8 | {}loss scale: 1.0 |\n"
    log = read("".join(line.format(step, "lm loss: 2.0E+00 | " * (step < 3)) for step in range(1, 10)))
    assert (list(log.get()), max(log.get("loss_scale"))) == ([1, 2], 9)
