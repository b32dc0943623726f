"""Finds sentences, generated samples and error messages, whose numbers are no readings."""

import re

_SMALL_WORDS = frozenset(
    b"a about an and are as at be been but by can for from had has have he her his how if in into is it its"
    b" not of on or our she so than that the their then there these they this to was we were what when where"
    b" which who will with would you your".split()
)
# A line of readings has up to three different ones, as in `loss at step 5 on the test set`.
_WORDS_OF_A_SENTENCE = 4
# With this many, and this length, a line is running text.
_WORDS_OF_A_PARAGRAPH, PARAGRAPH_BYTES = 5, 240
_NAMED_LOSS = re.compile(rb"loss['\"]? ?[:=]? ?-?\d")

_ERROR = re.compile(
    r"(?:\wError|Exception|\wWarning)(?:\(\w{1,60}\))?: (?! *(?:[-+\[]?\d|nan|tensor))|[Oo]ut of memory"
    r"|File \"[^\"]{1,400}\", line \d"
)
_THREE_WORDS = r"(?:[a-z']{1,30}[,.]? ){2}[a-z]"
# Within quotes, three words in a row near the start.
OPENS_A_SENTENCE = rf"""(?:[^'"\\]|\\.){{0,200}}?{_THREE_WORDS}"""
# After a label, a word, and three in a row near it.
_STARTS_A_SENTENCE = rf"(?:[a-z']{{1,30}}[,.]? [^|]{{0,200}}?)?{_THREE_WORDS}"
_LABELS = "sample|completion|prompt|generated|generation|response|output|prediction|answer|question|text"
SAMPLE_LABEL = rf"\b(?:{_LABELS})(?:[ _](?:text|output|\#?\d{{1,9}}))?(?:\]:?|:|>|=) *"
_SAMPLE = re.compile(
    # Quoted text after a name, and the text after a sample's label.
    rf"""(?:(?<=[:=])\ ?(?P<quote>['"])(?={OPENS_A_SENTENCE})"""
    r"""(?P<quoted>(?:[^'"\\]+|\\.|(?!(?P=quote)[,}\s]).)*)"""
    rf"|{SAMPLE_LABEL}(?={_STARTS_A_SENTENCE})(?P<labelled>[^|]*$|(?:(?! \| ).)*))",
    re.IGNORECASE,
)
SAMPLE_FILLING = "a a a 0.0"
# A sample has one of these, which are found far quicker than that pattern.
_OPENINGS = [*_LABELS.split("|"), *(f"{tie}{quote}" for tie in (":", ": ", "=", "= ") for quote in "'\"")]
_LOSS_WITH_DECIMALS = re.compile(r"loss\w{0,20}['\"]? ?[:=]? ?-?\d+\.\d", re.IGNORECASE)

_OWN_LOSS = re.compile(r"loss\w{0,20}['\"]? ?[:=]? ?(?:tensor\()?-?(?:\d|nan|inf)", re.IGNORECASE)


def is_sentence(text: str) -> bool:
    return _small_words(text.encode("latin-1")) >= _WORDS_OF_A_SENTENCE


def is_paragraph(line: bytes) -> bool:
    """A quick test for running text, which saves the analysis of lines that never share a shape."""
    if len(line) <= PARAGRAPH_BYTES or line.find(b"%||") >= 0 or _NAMED_LOSS.search(line.lower()):
        return False
    # The start of a long line usually settles it.
    start = line[: line.rfind(b" ", 0, PARAGRAPH_BYTES) + 1]
    return _small_words(start) >= _WORDS_OF_A_PARAGRAPH or _small_words(line) >= _WORDS_OF_A_PARAGRAPH


def is_debug_output(shape: bytes) -> bool:
    """NCCL_DEBUG=INFO can fill a log with addresses, which give each line a shape of its own."""
    # On bytes, `find` takes a third of the time of `in`.
    return (shape.find(b" NCCL INFO ") >= 0 or shape.find(b" 0x0") >= 0) and shape.lower().find(b"loss") < 0


def is_remark(line: bytes) -> bool:
    """A sentence gives no number but a loss. The words of a sample in it would not count as its own."""
    lower = line.lower()
    if _small_words(lower) < _WORDS_OF_A_SENTENCE or b"loss" in lower:
        return False
    return not _may_hold_a_sample(line.decode("latin-1"))


def is_error(text: str) -> bool:
    """Whether a line is an error's text. One that follows a loss on its line does not take that away."""
    found = _ERROR.search(text)
    return bool(found and not _LOSS_WITH_DECIMALS.search(text, 0, found.start()))


def without_samples(text: str, gap: str) -> str:
    """The text with gaps for quoted sentences, and for what follows a label such as `sample:`."""
    if not _may_hold_a_sample(text):
        return text
    rest = _SAMPLE.sub(lambda found: gap * len(found[0]), text)
    # A logger may quote a whole line of readings. Beside the line's own loss, a loss is part of the sample.
    if not is_a_reading(text) or _OWN_LOSS.search(rest):
        return rest
    return _SAMPLE.sub(lambda found: found[0] if is_a_reading(found[0]) else gap * len(found[0]), text)


def with_samples_alike(text: str) -> str:
    """The text with three words and one long decimal in place of each sample's, which no analysis reads."""

    def filled(found: re.Match[str]) -> str:
        start = max(found.start("quoted"), found.start("labelled"))
        if found.end() - start < len(SAMPLE_FILLING) or is_a_reading(found[0]):
            return found[0]
        return text[found.start() : start] + SAMPLE_FILLING.ljust(found.end() - start, "0")

    return _SAMPLE.sub(filled, text) if _may_hold_a_sample(text) else text


def _may_hold_a_sample(text: str) -> bool:
    return any(map(text.lower().__contains__, _OPENINGS))


def is_a_reading(sample: str) -> bool:
    return "loss" in sample.lower() and bool(_LOSS_WITH_DECIMALS.search(sample))


def _small_words(line: bytes) -> int:
    return len(_SMALL_WORDS.intersection(line.lower().split()))
