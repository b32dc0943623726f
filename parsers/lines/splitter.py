"""Cuts a text log's bytes into the lines that a terminal would have shown, one for each redraw."""

import re
from collections.abc import Sequence

from parsers.lines.prefixes import launcher_prefix

# Argument dumps reach some tens of kilobytes; no line of readings comes near.
MAX_LINE_BYTES = 256 * 1024
# `srun -l` ends a line after this many bytes, and labels the rest as a new one.
SRUN_CUT_BYTES = 1024

_ESCAPE = re.compile(rb"\x1b(?:\[[0-9;?]{0,40}[A-Za-z]|\([A-Z]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\))")
_BAR_GLYPHS = re.compile(rb"%\|[^|\n]{1,600}\|")
# `dmon wait` prints stacks into the job's own log. They quote the script, whose lines are not its output.
STACKS_PREFIX = "dmon stacks:"
_STACKS = re.compile(STACKS_PREFIX.encode() + rb"[^\r\n]*")
_SRUN_LABEL = re.compile(rb" {0,6}\d{1,7}: ")
_BACKSPACE_AS_RETURN = bytes.maketrans(b"\b", b"\r")
_AS_ASCII = {"\ufeff": b"", "：": b":", "，": b",", "│": b"|", "┃": b"|", "−": b"-", "\xa0": b" "}


def clean(text: bytes) -> bytes:
    """Text without colour codes, byte-order marks, the filling of progress bars and dmon's own stacks."""
    if b"\x1b" in text:
        text = _ESCAPE.sub(b"", text)
    text = _BAR_GLYPHS.sub(b"%||", _STACKS.sub(b"", text))
    if not text.isascii():
        for sign, plain in _AS_ASCII.items():
            # The search for one byte is many times quicker than that for several.
            if sign.encode()[-1:] in text:
                text = text.replace(sign.encode(), plain)
    return text


def returns_end_lines(head: bytes) -> bool:
    """Whether a file that begins so has carriage returns for line ends. A bar begins with one instead."""
    return b"\n" not in head and b"\0" not in head and not head.startswith(b"\r")


class LineSplitter:
    """Gives clean lines with their numbers in the file, however the bytes arrive.

    Each redraw of a bar is a line of its own, with the number and the launcher's prefix of the line
    that holds it. Lines may be empty. One that is longer than MAX_LINE_BYTES is dropped and counted.
    """

    def __init__(self) -> None:
        self.too_long = 0
        self._number = 1
        self._pending = b""
        # Of the line whose newline has not come yet: its prefix, srun's label and its length so far.
        self._prefix = b""
        self._label = b""
        self._length = 0
        # The unfinished text of each srun task whose line was cut.
        self._cut: dict[bytes, bytes] = {}

    def feed(self, data: bytes) -> tuple[list[bytes], Sequence[int]]:
        """The lines that `data` completes, and their numbers."""
        if b"\0" in data or b"\b" in data:
            data = data.translate(_BACKSPACE_AS_RETURN, b"\0")
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if not end:
            if len(self._pending) <= MAX_LINE_BYTES:
                self._pending += data[: MAX_LINE_BYTES + 1]
            return [], ()
        block, self._pending = self._pending + data[:end], data[end : end + MAX_LINE_BYTES + 1]
        if not self._length and not self._cut and b"\r" not in block:
            lines = block.split(b"\n")
            if max(map(len, lines)) < SRUN_CUT_BYTES:
                cleaned = clean(block)
                lines = lines if cleaned is block else cleaned.split(b"\n")
                lines.pop()
                self._number += len(lines)
                return lines, range(self._number - len(lines), self._number)
        return self._split_redraws_and_cuts(block)

    def finish(self) -> tuple[list[bytes], Sequence[int]]:
        """The lines that still wait for their end."""
        lines, numbers = self.feed(b"\n") if self._pending else ([], ())
        rests = [clean(label + rest) for label, rest in self._cut.items()]
        self._cut = {}
        return lines + rests, [*numbers, *[self._number - 1] * len(rests)]

    def _split_redraws_and_cuts(self, block: bytes) -> tuple[list[bytes], Sequence[int]]:
        lines: list[bytes] = []
        numbers: list[int] = []
        *whole, unfinished = block.split(b"\n")
        for line in whole:
            if self._length or self._cut or len(line) >= SRUN_CUT_BYTES or b"\r" in line[:-1]:
                lines += self._draws(line, ended=True)
                self._length = 0
            else:
                lines.append(line.removesuffix(b"\r"))
            numbers += [self._number] * (len(lines) - len(numbers))
            self._number += 1
        if unfinished:
            lines += self._draws(unfinished, ended=False)
            numbers += [self._number] * (len(lines) - len(numbers))
        return (clean(b"\n".join(lines)).split(b"\n") if lines else []), numbers

    def _draws(self, text: bytes, ended: bool) -> list[bytes]:
        draws = text.split(b"\r")
        if not self._length:
            label = _SRUN_LABEL.match(draws[0])
            self._label = label[0] if label else b""
            self._prefix = draws[0][: launcher_prefix(draws[0][:200].decode("latin-1")).end]
            draws[0] = draws[0][len(self._prefix) :]
            if self._label in self._cut:
                draws[0] = self._cut.pop(self._label) + draws[0]
        self._length += len(text)
        is_cut = self._label and self._length - len(self._label) == SRUN_CUT_BYTES
        if ended and is_cut and len(draws[-1]) <= MAX_LINE_BYTES:
            self._cut[self._label] = self._prefix[len(self._label) :] + draws.pop()
        room = MAX_LINE_BYTES - len(self._prefix)
        self.too_long += sum(len(draw) > room for draw in draws)
        return [self._prefix + draw for draw in draws if 0 < len(draw) <= room]
