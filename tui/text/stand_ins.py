"""The ASCII stand-in for each sign that the screen draws or a report prints."""


def _for_braille(dots: int) -> str:
    upper, lower = dots & 0x1B, dots & 0xE4
    if upper and lower:
        return "|" if dots & 0x09 and dots & 0xC0 else "-"
    return "'" if upper else "." if lower else " "


STAND_INS = {
    **str.maketrans("╭╮╰╯─│┤┬└┊━▲◆●×↻✓✗·…▶‖→←↑↓°▸▾▁▂▃▄▅▆▇", "++++-|+++:#!*oxR+X-~>|><^v >v_.-=+*#"),
    **str.maketrans("░█▓╱▒▚", "dfbwo."),
    **{0x2800 + dots: ord(_for_braille(dots)) for dots in range(256)},
}


def stand_in(error: UnicodeError) -> tuple[str, int]:
    """A codec's error handler, for the characters that an encoding lacks."""
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(STAND_INS)
    return text.encode("ascii", "replace").decode(), error.end
