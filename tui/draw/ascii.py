"""Turns the screen's lines into ASCII, for --ascii."""

from rich.cells import cell_len

from tui.text.stand_ins import STAND_INS


def to_ascii(text: str) -> str:
    """The result has the same width."""
    text = text.translate(STAND_INS)
    return text if text.isascii() else "".join(c if c.isascii() else "?" * cell_len(c) for c in text)
