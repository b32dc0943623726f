import re
from pathlib import Path

import pytest

from parsers import formats
from parsers.formats import FORMATS
from parsers.text.line import counters, statements
from parsers.text.line.fields import find_fields, without_noise
from tests.parsers.reading import read


@pytest.mark.parametrize("named", FORMATS, ids=lambda named: named.name)
@pytest.mark.parametrize("prefix", ["", "0: "])
def test_a_format_reads_its_own_sample(named, prefix):
    log = read("".join(f"{prefix}{line}\n" for line in named.sample.split("\n")))
    assert log.facts["format"] == named.name
    assert {name: log.last(name) for name in named.gives} == pytest.approx(named.gives)


def entries(field):
    return [
        pytest.param(named, key, id=f"{named.name}:{key}")
        for named in FORMATS
        for key in getattr(named, field)
    ]


def reads_its_sample(named):
    log = read(named.sample + "\n")
    return {name: log.last(name) for name in named.gives} == pytest.approx(named.gives)


@pytest.mark.parametrize(("named", "key"), entries("meanings"))
def test_a_sample_fails_without_each_meaning(named, key, monkeypatch):
    monkeypatch.delitem(named.meanings, key)
    assert not reads_its_sample(named)


@pytest.mark.parametrize(("named", "word"), entries("words"))
def test_a_sample_fails_without_each_word(named, word, monkeypatch):
    monkeypatch.setattr(formats, "_WORDS", [each for each in formats._WORDS if each[0].pattern != word])
    assert not reads_its_sample(named)


@pytest.mark.parametrize("named", [each for each in FORMATS if each.step_name], ids=lambda named: named.name)
def test_a_sample_has_another_step_without_its_step_name(named, monkeypatch):
    step = int(re.findall(rf"{named.step_name}\W+(\d+)", named.sample)[-1])
    assert max(read(named.sample).get()) == step
    others = [
        (re.compile(each.pattern.replace(f"|{named.step_name}", "")), kind) for each, kind in counters._KINDS
    ]
    monkeypatch.setattr(counters, "_KINDS", others)
    assert step not in read(named.sample).get()


@pytest.mark.parametrize(("named", "pattern"), entries("statements"))
def test_a_statements_sample_is_read_only_with_its_pattern(named, pattern, monkeypatch):
    sample, groups = named.statements[pattern], set(re.compile(pattern).groupindex)
    assert groups <= set(statements.read_statements(sample))
    others = [each for each in statements._PATTERNS if each.pattern != pattern]
    monkeypatch.setattr(statements, "_patterns_about", lambda subjects: others)
    assert not groups <= set(statements.read_statements(sample))


@pytest.mark.parametrize(("named", "pattern"), entries("noise"))
def test_the_numbers_in_a_sample_of_noise_are_no_readings(named, pattern):
    sample = named.noise[pattern]
    assert find_fields(sample) and not find_fields(without_noise(sample))


def test_the_manual_lists_every_format():
    manual = (Path(__file__).parents[2] / "docs/formats.md").read_text()
    assert [named.name for named in FORMATS if f"`{named.name}`" not in manual] == []


def test_megatron_goes_on_counting_while_it_prints_no_loss():
    line = " iteration {}/ 99 | consumed samples: 8 | {}loss scale: 1.0 |\n"
    log = read("".join(line.format(step, "lm loss: 2.0E+00 | " * (step < 3)) for step in range(1, 10)))
    assert (list(log.get()), max(log.get("loss_scale"))) == ([1, 2], 9)
