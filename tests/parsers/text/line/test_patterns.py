import pytest

from parsers.text.line.patterns import BadPattern, compile_pattern
from tests.parsers.reading import read


def test_a_pattern_with_a_loss_replaces_the_general_readers():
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
