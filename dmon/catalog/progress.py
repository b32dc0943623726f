"""How the code that reads logs tells a command how far it has got."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dmon.model.run import Run


class Progress:
    """Shows nothing. A command that has a terminal passes one that does."""

    def show(self, describe: Callable[[], str]) -> None:
        """From now on, another thread may call `describe` at any time."""

    def hide(self) -> None:
        """Comes before anything is printed."""

    @contextmanager
    def looking_in(self, where: str) -> Iterator[None]:
        """For all the reading that follows a search for runs."""
        self.show(lambda: f"Looking for runs in {where}")
        try:
            yield
        finally:
            self.hide()

    def show_run(self, run: Run, number: int = 1, count: int = 1) -> None:
        which = f" ({number:,} of {count:,})" if count > 1 else ""
        self.show(lambda: f"Reading {run.files.name}{which}: {percent_read(run)}")


def percent_read(run: Run) -> str:
    """Rounded down, so that only a run that has been read whole has 100%."""
    return f"{int(run.share_read * 100)}%"
