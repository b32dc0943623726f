"""Tab 4, the output."""

import re
from pathlib import Path

from dmon import words
from dmon.live import ViewRequest
from dmon.output import OutputFile, OutputLine
from dmon.snapshot import Snapshot
from tui.charts.chart_view import SIDEWAYS_KEYS
from tui.draw.cursor import line_keys
from tui.draw.lines import Line, box, fit
from tui.text.escapes import plain
from tui.text.styles import CURSOR, DIM
from tui.views.pager import OutputChoice, Page, Pager
from tui.views.view import FooterKeys, Prompt, ScreenState, View

# In lower case, because the pager searches the text in lower case.
_ERROR = re.compile(
    r"traceback \(most recent|\b\w*(?:error|exception):|fatal|segmentation fault|out of memory|\bkilled\b"
)
SIDEWAYS_COLUMNS = 20
MAX_LABEL_WIDTH = 18


class OutputTab(View):
    """What the job printed: all ranks with their shared lines folded, or one file or rank at a time."""

    def __init__(self, state: ScreenState) -> None:
        super().__init__(state)
        self._pager = Pager(state.redraw)
        self._choices: list[OutputChoice] = []
        self._chosen, self._left, self._height = 0, 0, 1
        self._search_text = ""

    def render(self, run: Snapshot, width: int, height: int) -> list[Line] | str:
        self._choices, self._height = _choices(run, self.state.update.outputs), max(height - 2, 1)
        if not self._choices:
            if self.state.update.loading is not None:
                return "The output appears once the whole log has been read."
            return "This run has no file of printed output."
        self._chosen %= len(self._choices)
        choice = self._choices[self._chosen]
        place = f" ({self._chosen + 1} of {len(self._choices):,})" if len(self._choices) > 1 else ""
        title = [(choice.label, "bold"), (place, DIM)]
        if not (page := self._pager.page(choice, self._height)):
            return box(title, "Reading ...", width, height)
        title.append((page.notice and f"  {page.notice}", "yellow"))
        if not page.lines:
            return box(title, "Nothing printed yet.", width, height)
        note = "following" if page.following else f"{page.share:.0%}"
        return box(title, self._lines(page), width, height, note)

    def footer_keys(self, playback: FooterKeys) -> FooterKeys:
        keys = [("/", "search"), ("e", "first error"), ("←→", "rank"), ("f", "follow"), ("n", "next")]
        return keys + playback

    def request(self) -> ViewRequest:
        return ViewRequest(output=True)

    def handle_key(self, key: str) -> bool:
        if lines := line_keys(self._height).get(key):
            self._pager.scroll_by(lines)
        elif key in ("home", "g"):
            self._pager.scroll_to(0)
        elif key in ("end", "G", "f"):
            self._pager.scroll_to(None)
        elif key in ("left", "right"):
            self._chosen += 1 if key == "right" else -1
        elif key in SIDEWAYS_KEYS:
            self._left = max(self._left + SIDEWAYS_COLUMNS * SIDEWAYS_KEYS[key], 0)
        elif key == "/":
            self.state.prompt = Prompt("search", self._set_search_text)
        elif key in ("n", "N"):
            self._search(backwards=key == "N")
        elif key == "e":
            self._show_first_error()
        else:
            return False
        return True

    def handle_scroll(self, down: bool) -> None:
        self._pager.scroll_by(3 if down else -3)

    def _set_search_text(self, text: str, submitted: bool) -> None:
        self._search_text = text
        if submitted:
            self._search(from_start=True)

    def _search(self, backwards: bool = False, from_start: bool = False) -> None:
        if text := self._search_text:
            regex = re.escape(text.encode().lower())
            self._pager.search(regex, f"no match for '{text}'", backwards, from_start)

    def _show_first_error(self) -> None:
        self._chosen, line = self._place_of_failure() or (self._chosen, None)
        if self._choices:
            self._pager.page(self._choices[self._chosen % len(self._choices)], self._height)
        if line:
            self._pager.go_to_line(line)
        else:
            self._pager.search(_ERROR.pattern.encode(), "no error found", backwards=False, from_start=True)

    def _place_of_failure(self) -> tuple[int, int | None] | None:
        """The choice and line that the diagnosis points to. The first error is often not the root cause."""
        if not (self.state.update.run and (diagnosis := self.state.update.run.diagnosis)):
            return None
        # Each file has one choice that shows it whole, which comes before any that shows one rank of it.
        files = [(at, choice.files[0]) for at, choice in enumerate(self._choices) if not choice.folded]
        for evidence in diagnosis.evidence:
            for at, file in files:
                if evidence.line and Path(evidence.file) == file.path:
                    return at, evidence.line
        own = [at for at, file in files if file.rank is not None and file.rank == diagnosis.rank]
        return (own[0], None) if own else None

    def _lines(self, page: Page) -> list[Line]:
        labels = [f"[{words.ranks_phrase(line.ranks)}]" if line.ranks else "" for line in page.lines]
        size = min(max(map(len, labels)), MAX_LABEL_WIDTH)
        lines = []
        for line, label in zip(page.lines, labels, strict=True):
            pointer = ("▸" if line.start == page.found else " ", "bold yellow")
            ranks = fit([(label, DIM if len(line.ranks) > 1 else "cyan")], size)
            lines.append([pointer, *ranks, (" " * bool(size), ""), *self._text(line)])
        return lines

    def _text(self, line: OutputLine) -> Line:
        text, wanted = plain(line.text)[self._left : self._left + 1000], self._search_text
        style = "red" if _ERROR.search(text[:300].lower()) else ""
        parts = re.split(f"({re.escape(wanted)})", text, flags=re.IGNORECASE) if wanted else [text]
        return [(part, CURSOR if index % 2 else style) for index, part in enumerate(parts)]


def _choices(run: Snapshot, files: tuple[OutputFile, ...]) -> list[OutputChoice]:
    """What the left and right keys go through."""
    earlier = [_whole(file, "earlier job: ") for file in files if file.is_earlier]
    return _of_one_job(run, tuple(file for file in files if not file.is_earlier)) + earlier


def _whole(file: OutputFile, title: str = "") -> OutputChoice:
    rank = "" if file.rank is None else f"rank {file.rank}: "
    return OutputChoice(title + rank + file.path.name, (file,))


def _of_one_job(run: Snapshot, files: tuple[OutputFile, ...]) -> list[OutputChoice]:
    whole = list(map(_whole, files))
    folded = OutputChoice("all ranks", files, folded=True)
    if len(files) > 1:
        return [folded, *whole]
    if not files or files[0].rank is not None or len(run.ranks) < 2:
        return whole
    return [*whole, folded, *(OutputChoice(f"rank {rank.rank}", files, rank.rank) for rank in run.ranks)]
