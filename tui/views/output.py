"""What the job printed: all ranks folded, or one file or rank at a time."""

import re
from pathlib import Path

from dmon import words
from dmon.live import ViewRequest
from dmon.output import OutputFile, OutputLine
from dmon.snapshot import Snapshot
from tui.draw.lines import CURSOR, FAINT, Line, box, centred, fit
from tui.text import plain
from tui.views.pager import Choice, Page, Pager
from tui.views.view import Stage, View

# In lower case, as the panes search.
_ERROR = (
    r"traceback \(most recent|\b\w*(?:error|exception):|fatal|segmentation fault|out of memory|\bkilled\b"
)
_LOOKS_LIKE_ERROR = re.compile(_ERROR, re.IGNORECASE)
SIDEWAYS_COLUMNS = 20
WIDEST_LABEL = 18


class Output(View):
    name = "output"

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._pager = Pager(stage.redraw)
        self._choices: list[Choice] = []
        self._chosen, self._left, self._height = 0, 0, 1
        self._needle = ""

    def draw(self, run: Snapshot, width: int, height: int) -> list[Line]:
        self._choices, self._height = _choices(run, self.stage.update.outputs), max(height - 2, 1)
        if not self._choices:
            if self.stage.update.loading is not None:
                return centred("The output shows once the history has been read.", width, height)
            return centred("This run has no file of printed output.", width, height)
        self._chosen %= len(self._choices)
        choice = self._choices[self._chosen]
        page = self._pager.page(choice, self._height)
        place = f" ({self._chosen + 1} of {len(self._choices):,})" if len(self._choices) > 1 else ""
        title = [
            (choice.label, "bold"),
            (place, FAINT),
            (f"  {page.remark}" if page and page.remark else "", "yellow"),
        ]
        if not page or not page.lines:
            return box(
                title,
                centred("Nothing printed yet." if page else "Reading ...", width - 2, height - 2),
                width,
                height,
            )
        return box(
            title, self._lines(page), width, height, "following" if page.following else f"{page.share:.0%}"
        )

    def hints(self) -> list[tuple[str, str]]:
        return [("/", "search"), ("e", "first error"), ("←→", "rank"), ("f", "follow"), ("n", "next")]

    def wishes(self) -> ViewRequest:
        return ViewRequest(output=True)

    def press(self, key: str) -> bool:
        scrolls = {"up": -1, "k": -1, "down": 1, "j": 1, "pageup": -self._height, "pagedown": self._height}
        if key in scrolls:
            self._pager.scroll(scrolls[key])
        elif key in ("home", "g"):
            self._pager.to_start()
        elif key in ("end", "G", "f"):
            self._pager.to_end()
        elif key in ("left", "right"):
            self._chosen += 1 if key == "right" else -1
        elif key in ("shift+left", "shift+right", "H", "L"):
            self._left = max(self._left + SIDEWAYS_COLUMNS * (1 if key in ("shift+right", "L") else -1), 0)
        elif key == "/":
            self.stage.ask("search", self._set_needle)
        elif key in ("n", "N"):
            self._search(backwards=key == "N")
        elif key == "e":
            self._first_error()
        else:
            return False
        return True

    def scroll(self, down: bool) -> None:
        self._pager.scroll(3 if down else -3)

    def _set_needle(self, text: str, entered: bool) -> None:
        self._needle = text
        if entered:
            self._search(anew=True)

    def _search(self, backwards: bool = False, anew: bool = False) -> None:
        if self._needle:
            pattern = re.compile(re.escape(self._needle.encode().lower()))
            self._pager.search(pattern, f"'{self._needle}' is not here", backwards, anew)

    def _first_error(self) -> None:
        """The culprit's own, where there is a diagnosis: the first in the file is often a victim's."""
        found = self.stage.update.run.diagnosis if self.stage.update.run else None
        whole = {
            c.files[0].path: at for at, c in enumerate(self._choices) if not c.folded and c.only_rank is None
        }
        evidence = (
            next((e for e in found.evidence if e.line and Path(e.file) in whole), None) if found else None
        )
        own = (
            at
            for at in whole.values()
            if found and found.rank is not None and self._choices[at].files[0].rank == found.rank
        )
        self._chosen = whole[Path(evidence.file)] if evidence else next(own, self._chosen)
        if self._choices:
            self._pager.page(self._choices[self._chosen % len(self._choices)], self._height)
        if evidence and evidence.line:
            self._pager.to_line(evidence.line)
        else:
            self._pager.search(re.compile(_ERROR.encode()), "no error here", anew=True)

    def _lines(self, page: Page) -> list[Line]:
        labels = [f"[{words.ranks_phrase(line.ranks)}]" if line.ranks else "" for line in page.lines]
        size = min(max(map(len, labels)), WIDEST_LABEL)
        lines = []
        for line, label in zip(page.lines, labels, strict=True):
            start = [*fit([(label, FAINT if len(line.ranks) > 1 else "cyan")], size), (" " * bool(size), "")]
            lines.append(
                [("▸" if line.start == page.found else " ", "bold yellow"), *start, *self._text(line)]
            )
        return lines

    def _text(self, line: OutputLine) -> Line:
        text = plain(line.text)[self._left : self._left + 1000]
        style = "red" if _LOOKS_LIKE_ERROR.search(text[:300]) else ""
        parts = (
            re.split(f"({re.escape(self._needle)})", text, flags=re.IGNORECASE) if self._needle else [text]
        )
        return [(part, CURSOR if index % 2 else style) for index, part in enumerate(parts)]


def _choices(run: Snapshot, files: tuple[OutputFile, ...]) -> list[Choice]:
    whole = [
        Choice(file.path.name if file.rank is None else f"rank {file.rank}: {file.path.name}", (file,))
        for file in files
    ]
    if len(files) > 1:
        return [Choice("all ranks", files, folded=True), *whole]
    if not files or files[0].rank is not None or len(run.ranks) < 2:
        return whole
    ranks = [Choice(f"rank {rank.rank}", files, rank.rank) for rank in run.ranks]
    return [*whole, Choice("all ranks", files, folded=True), *ranks]
