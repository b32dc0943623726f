import math
import re
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from tests import logs
from tests.commands import installed, refused, steps_text

HOSTILE = (
    "<script>alert(1)</script> [a](http://x.test) ![b](c) @team #12 *b* `c` ``` a|b\\|c &amp; \x1b[31mred"
)
SHOWN = HOSTILE.replace("\x1b[31m", "")
KEY = "hf_" + "a1B2" * 9


class Page(HTMLParser):
    """The tags, attributes and text of a report, as a browser or a Markdown viewer would have them."""

    def __init__(self, done, format):
        super().__init__()
        assert (done.code, done.err) == (0, "")
        self.tags, self.attributes, self.text, self.rows = set(), [], "", []
        self._in_cell = False
        self.feed(
            done.out if format == "html" else MarkdownIt().enable(["table", "strikethrough"]).render(done.out)
        )

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        self.rows += [[]] * (tag == "tr")
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data


@pytest.fixture(params=["md", "html"])
def page(request, dmon):
    return lambda *arguments: Page(dmon("report", *arguments, "--format", request.param), request.param)


def test_one_run_has_its_verdict_evidence_curves_ranks_events_and_settings(page, sweep):
    report = page("logs/broken")
    for part in (
        "FAILED",
        "rank 1 (node01)",
        "loss 7.",
        "rank1.jsonl:22",
        "Curves",
        "tokens/s",
        "train.py --seed 0 --lr 0.3",
    ):
        assert part in report.text
    assert ["1", "node01", "failed", "20"] in [row[:4] for row in report.rows]
    assert ["1", "start", "Started with 2 ranks."] in [row[1:] for row in report.rows]


def test_a_sweep_has_its_leaderboard_and_the_evidence_of_its_failure(page, sweep):
    report = page()
    assert [row[:3] for row in report.rows[1:4]] == [
        ["1", "lr=0.2", "finished"],
        ["2", "lr=0.1", "finished"],
        ["-", "lr=0.3", "failed"],
    ]
    assert "KeyError: 'label'" in report.text and "seed=0" in report.text


@pytest.mark.parametrize("others", [0, 1])
def test_text_from_a_log_stays_text_and_secrets_are_masked(page, tmp_path, others):
    folder = tmp_path / "logs" / "1. <img src=x> _a_"
    argv = ["train.py", "--hub_token", "abc123def", HOSTILE]
    last = logs.write_run(
        folder, 1, 5, argv=argv, host="<b>|", end=None, change=lambda *_: {"metrics": {HOSTILE: 1}}
    )
    traceback = f"```\n</pre>\nlogin({KEY})\nValueError: {HOSTILE} password=abc123def"
    error = {"type": "ValueError", "message": f"{HOSTILE} password=abc123def", "traceback": traceback}
    config = {"wandb/api_key": "abc123def", "note": HOSTILE}
    records = logs.record("info", last, config=config), logs.record("end", last, status="failed", error=error)
    logs.append(folder / "rank0.jsonl", *records)
    if others:
        logs.write_run(tmp_path / "logs/other", 1, 5)
        logs.append(
            tmp_path / "logs/other/rank0.jsonl",
            logs.record("info", last, config={"wandb/api_key": "abc123deg"}),
        )
    report = page()
    assert not report.tags & {"script", "a", "img", "b", "em", "strong", "ol", "ul", "link"}
    assert f"ValueError: {SHOWN} password=***" in report.text and "```\n  </pre>" in report.text
    assert "1. <img src=x> _a_" in report.text
    assert not re.search(f"abc123de|{KEY}|\x1b", report.text + str(report.attributes))
    assert any(SHOWN in cell for row in report.rows for cell in row)


def test_the_page_loads_nothing_and_a_spike_of_one_step_shows_in_it(dmon, tmp_path):
    def change(rank, step):
        return {"loss": {2001: 50, 2500: math.nan}.get(step, 1)}

    logs.write_run(tmp_path / "logs/a", 1, 3000, change=change)
    done = dmon("report", "--format", "html")
    assert not {name for name, _ in Page(done, "html").attributes} & {"src", "href"}
    assert not re.search(r"url\(|@import|https?:|nan[,\" ]", done.out) and len(done.out) < 100_000
    loss = re.search(r"<svg viewBox.*?</svg>", done.out)[0]
    assert (
        ">50</text>" in loss and ",16.0 " in re.search(r'<polygon points="([^"]*)', loss)[1] and ">×<" in loss
    )


@pytest.mark.parametrize("losses", [[], ["nan"], ["1e308", "-1e308"], ["2.5"], ["0.0", "0.0", "inf"]])
def test_any_readings_or_none_give_a_report(page, tmp_path, losses):
    text = "".join(f"step {n} loss {loss}\n" for n, loss in enumerate(losses))
    for name in "abc":
        (tmp_path / f"{name}.log").write_text(
            text + 'Traceback (most recent call last):\n  File "a.py", line 1, in f\nOSError: x\n'
        )
    assert "OSError: x" in page("a.log").text and "3 failed" in page(".").text


def test_it_is_utf_8_in_any_locale_and_refuses_what_is_no_log(tmp_path, monkeypatch):
    (tmp_path / "é.log").write_text(steps_text(1, 100))
    done = installed("report", "é.log", cwd=tmp_path, enter=("env", "PYTHONIOENCODING=ascii"))
    assert done.out.startswith("# é.log\n") and "▇" in done.out
    assert refused(installed("report", "none", cwd=tmp_path), "does not exist")
