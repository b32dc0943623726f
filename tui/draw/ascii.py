"""The ASCII stand-in for each character that the screen draws, for --ascii."""

from rich.cells import cell_len


def _for_braille(dots: int) -> str:
    upper, lower = dots & 0x1B, dots & 0xE4
    if upper and lower:
        return "|" if dots & 0x09 and dots & 0xC0 else "-"
    return "'" if upper else "." if lower else " "


_TABLE = {
    **str.maketrans("╭╮╰╯─│┤┬└┊━▲◆●×↻✓✗·…▶‖→←↑↓°▸▁▂▃▄▅▆▇", "++++-|+++:#!*oxR+X-~>|><^v >_.-=+*#"),
    **{0x2800 + dots: ord(_for_braille(dots)) for dots in range(256)},
}


def to_ascii(text: str) -> str:
    """The result has the same width."""
    text = text.translate(_TABLE)
    return text if text.isascii() else "".join(c if c.isascii() else "?" * cell_len(c) for c in text)
