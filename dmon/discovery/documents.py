"""Tells a project's documents, scripts and data sets from logs, where a file's ending does not."""

import re
from pathlib import Path

_DOCUMENT_NAME = re.compile(
    r"(?:read_?me|requirements|licen[cs]e)(?:[._ -].*)?|(?:notes?|todo|copying|changelog|changes|news|authors"
    r"|contributing|faq|(?:make|docker|just|snake)file|cmakelists|pkg-info)(?:\.txt)?",
    re.IGNORECASE,
)
_LOG_WORD = re.compile(
    r"(?<![a-z])(?:(?:train(?:ing)?|run)?logs?|metrics?|history|loss(?:es)?|progress|stats|scalars"
    r"|(?:std)?(?:out|err)|output|errors?)(?![a-z])",
    re.IGNORECASE,
)
_TABLE_NAME = re.compile(r"\.(?:csv|tsv|jsonl|ndjson)\b", re.IGNORECASE)
# A data set may well have a column `loss` or `step`. It seldom has two of these kinds.
_TRAINING_FIELDS = [
    re.compile(rf"(?<![a-z])(?:{words})(?![a-z])")
    for words in (
        r"\w*(?:step|epoch)s?|iter(?:ation)?s?|it|batch|updates?|episodes?",
        r"\w*loss(?:es)?|nll|mse|ppl|perplexity|rewards?",
        r"lr|learning.?rate|grad\w*|acc(?:uracy)?|throughput|mfu",
        r"train(?:ing)?|val(?:id|idation)?|eval",
    )
]
# A field whose value is a number, and a field of a logger that writes its messages as JSON.
_JSON_NUMBER = re.compile(r'(?<!\\)"([^"\\\n]{1,80})": ?(?:"?(?:-?\d|nan|inf)|\{)')
_JSON_MESSAGE = re.compile(r'(?<!\\)"(?:level(?:name)?|severity|msg|log|stream)":')
_HEADER_LINES, _LONGEST_FIELD = 8, 40
# A heading, a code fence, a list's item, or a sentence without figures.
_PROSE = re.compile(r"#{1,4} [A-Za-z]|```|[-*] [A-Za-z]|[A-Za-z](?:[A-Za-z,'`()-]* ){3,}[^\d=]*[a-z)`][.:?]$")
_PROSE_SHARE = 1 / 3


def is_document_or_data(path: Path, head: bytes) -> bool:
    """`head` is the file's first bytes."""
    name = path.name
    if _DOCUMENT_NAME.fullmatch(name) or path.parent.name.endswith((".dist-info", ".egg-info")):
        return True
    if _LOG_WORD.search(name):
        return False
    if head.startswith(b"#!") and "." not in name:
        return True
    text = head.decode("utf-8-sig", "replace")
    lines = [line.rstrip() for line in text.splitlines() if line.strip()]
    if _TABLE_NAME.search(name):
        return not _LOG_WORD.fullmatch(path.parent.name) and _is_data_set(text.lower(), lines)
    has_crashed = any(line.startswith("Traceback (most recent call last)") for line in lines)
    prose = sum(bool(_PROSE.match(line[:400])) for line in lines)
    return prose > _PROSE_SHARE * len(lines) and (not has_crashed or "```" in text)


def _is_data_set(text: str, lines: list[str]) -> bool:
    if text.lstrip().startswith("{"):
        if _JSON_MESSAGE.search(text):
            return False
        fields = set(_JSON_NUMBER.findall(text))
    else:
        # Title rows may precede the header. Longer cells are a corpus's text.
        cells = (cell for line in lines[:_HEADER_LINES] for cell in re.split(r"[,;\t]", line.lower()))
        fields = {cell for cell in cells if len(cell) <= _LONGEST_FIELD and re.search("[a-z]{2}", cell)}
    kinds = sum(any(map(kind.search, fields)) for kind in _TRAINING_FIELDS)
    return kinds < min(2, max(len(fields) - 1, 1))
