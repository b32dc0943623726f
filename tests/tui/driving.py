"""Drives the app through Textual's Pilot, and writes the live runs that it shows."""

import asyncio
import functools
import time
from contextlib import asynccontextmanager

from dmon.catalog import Query
from dmon.live import Monitor
from tests.logs import append, record, write_run
from tui.screen.app import DmonApp

TIMEOUT_S = 60


class Driver:
    """Presses keys, and waits for text on the screen."""

    def __init__(self, app, pilot):
        self.app, self.pilot = app, pilot

    @property
    def text(self):
        canvas = self.app.canvas
        return "\n".join(canvas.render_line(y).text.rstrip() for y in range(len(canvas.lines)))

    @property
    def line_widths(self):
        canvas = self.app.canvas
        return [canvas.render_line(y).cell_length for y in range(len(canvas.lines))]

    async def sees(self, wanted):
        """Waits until the screen holds this text, or this function of its text is true.

        A run that is still loading does not count. Its screen already shows the last step and loss, but
        it ignores the playback keys, and only a busy machine shows it for a log as small as a test's.
        """
        holds = wanted if callable(wanted) else lambda text: wanted in text
        deadline = time.monotonic() + TIMEOUT_S
        while self.app.state.update.loading is not None or not holds(self.text):
            assert time.monotonic() < deadline, f"never saw {wanted!r} in:\n{self.text}"
            await asyncio.sleep(0.02)

    async def press(self, *keys, then=None):
        await self.pilot.press(*keys)
        if then:
            await self.sees(then)


@asynccontextmanager
async def opened(*paths, size=(80, 24), replay=None, ascii_only=False):
    app = DmonApp(Monitor(Query(paths), replay), ascii_only)
    async with app.run_test(size=size) as pilot:
        yield Driver(app, pilot)


def driven(test):
    """Lets pytest run a test that is a coroutine."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


def live_run(folder, ranks=2, steps=30, **more):
    return write_run(folder, ranks, steps, **{"began": time.time() - steps, "end": None, **more})


def one_more_step(folder, step, ranks=2, **fields):
    for rank in range(ranks):
        append(
            folder / f"rank{rank}.jsonl", record("step", time.time(), step=step, **{"loss": 1.25, **fields})
        )
