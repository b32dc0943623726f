"""A report as one HTML file, which runs no script and loads nothing."""

from collections.abc import Iterator
from html import escape

from tui.report import svg
from tui.report.blocks import Block, Chart, Charts, Code, Heading, Paragraph, Table, shown, shown_lines
from tui.text import numbers
from tui.text.styles import EVENT_SYMBOLS, SEVERITY_SYMBOLS

# A longer cell may wrap.
MAX_UNBROKEN = 40
_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h1, h2, p, figcaption { overflow-wrap: anywhere }
h1 { margin-bottom: 0 }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem; border-bottom: 1px solid #8884 }
.verdict { padding: .6rem .9rem; border-left: 5px solid #888; background: #8882; font-size: 1.05rem }
.success { border-color: #2a9d4b } .warning { border-color: #d99100 } .error { border-color: #d6333f }
pre { padding: .7rem; background: #8882; font-size: 13px; white-space: pre-wrap; overflow-wrap: anywhere }
.table { overflow-x: auto; margin: .8rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; text-align: left; vertical-align: top; border-bottom: 1px solid #8883 }
th, td { white-space: nowrap } .number { text-align: right } .prose { white-space: normal; min-width: 20rem }
.charts { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(min(21rem, 100%), 1fr)) }
.overlay { grid-template-columns: repeat(auto-fill, minmax(min(30rem, 100%), 1fr)) }
figure { margin: 0 } figure > svg { width: 100%; font-size: 12px } svg text { fill: currentColor }
figcaption { font-weight: 600 } figcaption span { font-weight: 400; margin-left: .6rem }
.legend { display: flex; flex-wrap: wrap; gap: .1rem 1.2rem; margin: .5rem 0 }
.curve:hover polyline { stroke-width: 4 }
"""
_HEAD = (
    '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
    '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def html(blocks: list[Block]) -> str:
    title = next(block.text for block in blocks if isinstance(block, Heading))
    head = [_HEAD, f"<title>{_text(title)}</title>", f"<style>{_STYLE}</style>", "</head>", "<body>"]
    return "\n".join([*head, *(line for block in blocks for line in _lines(block)), "</body>", "</html>", ""])


def _text(text: str) -> str:
    return escape(shown(text))


def _lines(block: Block) -> Iterator[str]:
    if isinstance(block, Heading):
        yield f"<h{block.level}>{_text(block.text)}</h{block.level}>"
    elif isinstance(block, Paragraph) and block.severity:
        symbol = SEVERITY_SYMBOLS[block.severity][0]
        yield f'<p class="verdict {block.severity}">{symbol} {_text(block.text)}</p>'
    elif isinstance(block, Paragraph):
        yield f"<p>{_text(block.text)}</p>"
    elif isinstance(block, Code):
        yield f"<pre>{escape(shown_lines(block))}</pre>"
    elif isinstance(block, Table):
        yield '<div class="table"><table>'
        yield _row("th", block.titles, block.is_numeric)
        yield from (_row("td", row, block.is_numeric) for row in block.rows)
        yield "</table></div>"
    else:
        yield from _charts(block)


def _row(tag: str, cells: list[str], is_numeric: list[bool]) -> str:
    kinds = (
        "number" if each else "prose" * (len(cell) > MAX_UNBROKEN)
        for each, cell in zip(is_numeric, cells, strict=True)
    )
    openings = (f'<{tag} class="{kind}">' if kind else f"<{tag}>" for kind in kinds)
    return f"<tr>{''.join(f'{a}{_text(cell)}</{tag}>' for a, cell in zip(openings, cells, strict=True))}</tr>"


def _charts(block: Charts) -> Iterator[str]:
    legend = [f"{svg.swatch(place)} {_text(label)}" for place, label in enumerate(block.legend)]
    legend += [f"{EVENT_SYMBOLS[kind][0]} {kind}" for kind in dict.fromkeys(kind for _, kind in block.events)]
    if any(len(plot.not_finite) for chart in block.charts for plot in chart.plots.values()):
        legend.append(f"{svg.NOT_FINITE} NaN or infinite")
    yield f'<div class="legend">{"".join(f"<span>{each}</span>" for each in legend)}</div>'
    yield f'<div class="charts{" overlay" * bool(block.legend)}">'
    for chart in block.charts:
        caption = _text(chart.title) if block.legend else _last_values(chart)
        yield f"<figure><figcaption>{caption}</figcaption>{svg.chart(chart, block)}</figure>"
    yield "</div>"


def _last_values(chart: Chart) -> str:
    parts = []
    for place, (label, plot) in enumerate(chart.plots.items()):
        swatch = svg.swatch(place) if len(chart.plots) > 1 else ""
        parts.append(f"{swatch} {_text(label)}<span>{numbers.number(plot.summary.last)}</span>")
    return " &ensp;".join(parts)
