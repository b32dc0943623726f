"""Picks the parser for a file from its name and its first bytes."""

import re
from dataclasses import dataclass

from parsers.events import Event, Parser, Reparse
from parsers.harness_log.parser import HarnessParser, is_harness_log
from parsers.tensorboard.tfrecords import record_length

HEAD_BYTES = 8192
# A parser that has asked this often to read the same bytes again will not settle.
_MAX_REPARSES = 32

# Zip (which torch.save writes), pickle, NumPy, HDF5, GGUF, Parquet, Arrow, ELF, PDF, images and archives.
_BINARY_MAGIC = re.compile(
    rb"PK\x03\x04|\x80[\x02-\x05]|\x93NUMPY|\x89HDF|GGUF|PAR1|ARROW1|\x7fELF|%PDF"
    rb"|\x89PNG|\xff\xd8\xff|SQLite format"
    rb"|\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY|:W&B|[^\0].{3}\0{4}\{\"|.{257}ustar",
    re.DOTALL,
)
_CHECKPOINT_ENDINGS = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".distcp", ".npy", ".npz", ".pkl")
_CONTROL_BYTES = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
# Random bytes are one tenth control characters, and text with a few stray bytes far less.
_MAX_CONTROL_SHARE = 0.03
_JSON_DOCUMENT = re.compile(rb'(?:\{\s*[\r\n]\s*"|\[\s*\{\s*"|\{"[^"\n]{1,80}": ?\[|\{[^\n]*"log_history")')


@dataclass(frozen=True)
class ReadOptions:
    """How text logs are read."""

    # The user's own regular expressions, tried before any format.
    patterns: tuple[str, ...] = ()
    # False leaves every line to the general reader.
    named_formats: bool = True


@dataclass(frozen=True)
class TagContext:
    """What the tags of an event file mean beside those of its run's other files."""

    # The key under which `add_scalars` wrote the file, which only its folder's name holds.
    series: str = ""
    # The names in `parsers.names` that another file's tag has, each with that tag.
    held: frozenset[tuple[str, str]] = frozenset()
    # Whether another file's loss has a step that moves, so that this file's readings must not be numbered.
    has_steps: bool = False


def is_binary(name: str, head: bytes) -> bool:
    """Whether a file is a checkpoint or otherwise not text. NUL bytes may be holes, so they say nothing."""
    controls = len(head) - len(head.translate(None, _CONTROL_BYTES))
    written = len(head) - head.count(0)
    too_many = controls > max(_MAX_CONTROL_SHARE * written, 4)
    return name.lower().endswith(_CHECKPOINT_ENDINGS) or bool(_BINARY_MAGIC.match(head)) or too_many


def choose_parser(
    name: str, head: bytes, options: ReadOptions, tags: TagContext | None = None
) -> Parser | None:
    """The parser for a file, or None for a binary one. `name` has no `.gz`; `head` is its first bytes."""
    # Each parser is imported when it is first needed: compiling the text patterns would slow every start.
    if is_harness_log(head):
        return HarnessParser()
    if "tfevents" in name or (record_length(head) is not None and b"brain.Event" in head[:64]):
        from parsers.tensorboard.parser import TensorBoardParser

        return TensorBoardParser(tags.series, tags.held, tags.has_steps) if tags else TensorBoardParser()
    if is_binary(name, head):
        return None
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip(b"\0 \t\r\n")
    many_lines_of_json = re.match(rb"\{[^\r\n]*\}\s*[\r\n]\s*\{", text)
    # A log may open with its settings as JSON, so the name or the Trainer's keys must agree.
    is_document = name.lower().endswith(".json") or b'"log_history"' in head or b'"best_metric"' in head[:200]
    if is_document and _JSON_DOCUMENT.match(text) and not many_lines_of_json and not options.patterns:
        from parsers.json_history import JsonHistoryParser

        return JsonHistoryParser()
    from parsers.text.line.layout import Dialect
    from parsers.text.parser import TextParser

    json_lines = text.startswith(b'{"')
    dialect = Dialect(named_formats=options.named_formats, json_lines=json_lines)
    return TextParser(dialect, options.patterns, "jsonl" if json_lines else "text")


def parse_at_once(parser: Parser, data: bytes, is_whole_file: bool = True) -> list[Event]:
    """For bytes that are all in memory, so that a `Reparse` can be met here."""
    for _ in range(_MAX_REPARSES):
        events = parser.feed(data)
        if is_whole_file and Reparse not in map(type, events):
            events += parser.finish()
        if Reparse not in map(type, events):
            return events
        parser.rewind()
    return []
