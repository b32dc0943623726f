"""Draws dmon's screen as a PNG, through rsvg-convert. With no arguments, it makes the README's picture.

python scripts/picture.py [LOGS PICTURE] [--at STEP] [--size 120x30] [--keys 2 g] [--light]
"""

import argparse
import asyncio
import subprocess
from collections.abc import Iterator
from html import escape
from pathlib import Path

from rich.cells import cell_len

import sample_logs
from dmon.catalog import Query
from dmon.live import Monitor, ReplayOptions
from tui.draw.lines import Line
from tui.screen.app import DmonApp

CELL_WIDTH, CELL_HEIGHT, MARGIN = 9, 18, 10
NAMES = ("background", "text", "red", "green", "yellow", "blue", "magenta", "cyan")
DARK = ("#14161b", "#d7dae0", "#f0717a", "#8fd18a", "#e8c170", "#6fa8f5", "#cf8ef0", "#5cc8d7")
LIGHT = ("#ffffff", "#24292f", "#c4252f", "#17792f", "#916400", "#0a5fce", "#8446d4", "#0f7b8a")
# Each bit of a braille character, as its dot's column and row.
DOTS = ((0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3))


async def screen(options: argparse.Namespace) -> list[Line]:
    replay = None if options.at is None else ReplayOptions(at_step=options.at)
    is_demo = sample_logs.FOLDER in options.logs[0].resolve().parents
    app = DmonApp(Monitor(Query(tuple(options.logs)), replay), label=sample_logs.LABEL if is_demo else "")
    columns, rows = map(int, options.size.split("x"))
    async with app.run_test(size=(columns, rows)) as pilot:
        while app.state.update.run is None or app.state.update.loading is not None:
            await pilot.pause(0.1)
        for key in options.keys:
            await pilot.press(key)
            await pilot.pause(1)
        return app.canvas.lines


def shapes(line: Line, top: int, colours: dict[str, str]) -> Iterator[str]:
    left = MARGIN
    for text, style in line:
        colour = next((colours[word] for word in style.split() if word in colours), colours["text"])
        if "reverse" in style:
            size = f'width="{cell_len(text) * CELL_WIDTH}" height="{CELL_HEIGHT}"'
            yield f'<rect x="{left}" y="{top}" {size} fill="{colour}"/>'
            colour = colours["background"]
        weight, opacity = "bold" if "bold" in style else "normal", 0.5 if "dim" in style else 1
        yield f'<g fill="{colour}" font-weight="{weight}" opacity="{opacity}">'
        for char in text:
            if "\u2800" <= char <= "\u28ff":
                for x, y in (dot for bit, dot in enumerate(DOTS) if ord(char) >> bit & 1):
                    yield f'<circle cx="{left + 2.25 + x * 4.5}" cy="{top + 2.25 + y * 4.5}" r="1.4"/>'
            elif char != " ":
                yield f'<text x="{left}" y="{top + 14}">{escape(char)}</text>'
            left += cell_len(char) * CELL_WIDTH
        yield "</g>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--at", type=int)
    parser.add_argument("--size", default="120x30")
    parser.add_argument("--keys", nargs="*", default=[])
    parser.add_argument("--light", action="store_true")
    options = parser.parse_args()
    if not options.paths:
        options.paths, options.at = [sample_logs.FOLDER / "straggler", Path("docs/screen.png")], 220
    *options.logs, picture = options.paths
    lines, colours = (
        asyncio.run(screen(options)),
        dict(zip(NAMES, LIGHT if options.light else DARK, strict=True)),
    )
    width = sum(cell_len(text) for text, _ in lines[0]) * CELL_WIDTH + 2 * MARGIN
    height = len(lines) * CELL_HEIGHT + 2 * MARGIN
    svg = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"',
        ' font-family="DejaVu Sans Mono" font-size="15">',
        f'<rect width="100%" height="100%" rx="6" fill="{colours["background"]}"/>',
        *(
            shape
            for row, line in enumerate(lines)
            for shape in shapes(line, MARGIN + row * CELL_HEIGHT, colours)
        ),
        "</svg>",
    ]
    subprocess.run(["rsvg-convert", "--zoom=1.3", "-o", picture], input="".join(svg).encode(), check=True)


if __name__ == "__main__":
    main()
