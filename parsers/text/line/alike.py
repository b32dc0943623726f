"""Replaces the parts of a line that give no reading and differ every time, so that lines share a shape."""

import re

from parsers.text.line.prose import OPENS_A_SENTENCE, SAMPLE_FILLING, is_a_reading

_DECIMALS = rb"\.\d*(?:e[-+]\d+)?"
# The end of a float, two or more further ones, and the padding before the end of the list or of its line.
_FLOATS = re.compile(rb"(%b)((?: *, *-?\d+%b| +-?\d+%b){2,})( *(?=\]|,?$))?" % ((_DECIMALS,) * 3))
_JSON_SAMPLE = re.compile(rf'(": ?")(?={OPENS_A_SENTENCE})[^"\\]*(?:\\.[^"\\]*)*(?="[,}}])'.encode(), re.I)


class AlikeLine(bytes):
    """A line with parts replaced or left out."""

    whole: bytes


def whole_line(text: bytes) -> bytes:
    """The line as it was printed."""
    return whole_line(text.whole) if isinstance(text, AlikeLine) else text


def has_floats(shape: bytes) -> bool:
    """A quick test for three floats in a row, in a line whose digits are all 0."""
    return shape.count(b"0.") >= 3 and shape.translate(None, b"0e+-, ").find(b"...") >= 0


def with_lists_alike(line: bytes) -> bytes:
    """The line with zeros for all but the first of a list of floats, which alone has the list's name."""
    return _FLOATS.sub(_zeros, line)


def with_short_samples(line: bytes) -> bytes:
    """A line of JSON with a few words in place of each sample."""
    return _JSON_SAMPLE.sub(_few_words, line)


def _zeros(floats: re.Match[bytes]) -> bytes:
    first, further, end = floats.groups()
    if end is None:
        return floats[0]
    return first + (b", 0.0" if b"," in further else b" 0.0") * further.count(b".")


def _few_words(sample: re.Match[bytes]) -> bytes:
    return sample[0] if is_a_reading(sample[0].decode("latin-1")) else sample[1] + SAMPLE_FILLING.encode()
