"""Finds the settings that a script prints as it starts: a `Namespace`, a dict, a dataclass or a list."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from parsers.lines.prefixes import launcher_prefix
from parsers.lines.splitter import LineSplitter
from parsers.settings.reprs import fields_of, items_in, value_of

# Ranks repeat each other, so this many of a log's prints hold all that it has to say.
MAX_PRINTS = 64
MAX_PRINT_CHARS, MAX_PRINT_LINES = 1 << 16, 2000
# A logger's prefix and a title are shorter.
_MAX_TITLE_CHARS = 300
_ANY_OPENING = re.compile(rb"""\{\s*['"]|(?:space|Arguments|Args|Config)[({ ]|- arguments -""")
_OPENING = re.compile(
    r"""\b(?P<kind>[Nn]amespace|\w*(?:Arguments|Args|Config))(?=\((?:\w+=|$))|(?=\{\s*(?:['"]|$))"""
)
_TITLE = re.compile(
    r"(?:args|arguments|config(?:uration)?|cfg|h(?:yper)?[ -]?param(?:eter)?s"
    r"|params|settings|options|opts?)\W*$",
    re.IGNORECASE,
)
# A library prints its own config under its class's name, and a traceback quotes code and values.
_NOT_THE_SCRIPTS = re.compile(r"[a-z0-9]Config $|Error\b|Exception\b|Warning\b|^\s+\w.* = $|^\s*[+│|]")
# Quoted code, as in `wandb.log({`. A class's name, as in `AttributeDict({`, is a repr.
_CALL = re.compile(r"\b[a-z_]\w*\($")
_SETTING_NAME = re.compile(
    r"(?:^|[_.])(?:lr|learning_rate|batch_size|bs|seed|epochs|weight_decay|wd|dropout|optimizer|momentum|gamma"
    r"|warmup\w*|max_steps|max_iters|hidden\w*|layers?|model|model_name\w*|dataset|arch"
    r"|alpha|beta|temperature|depth|width|env_id|num_workers)$",
    re.IGNORECASE,
)
_READING_NAME = re.compile(
    r"(?:^|[_/ ])(?:loss|acc|accuracy|reward|return|ppl|perplexity|runtime|f1)$"
    r"|^(?:(?:global_)?step|iter|iteration|epoch|grad_norm)$",
    re.IGNORECASE,
)
# Many scripts call their number of epochs `epoch`. A dict of readings may hold `lr` and `batch_size`.
_KNOWN_BESIDE_A_READING = 3
_MEGATRON_START, _MEGATRON_END = "- arguments -", "- end of arguments -"
_DOTTED = re.compile(r"\s(\w+) \.{3,} (.*)")


def printed_settings(head: bytes) -> dict[str, Any]:
    """`head` is the log up to its first step. Where prints disagree, as ranks' do, the first counts."""
    if not _ANY_OPENING.search(head):
        return {}
    by_process: dict[str, list[str]] = defaultdict(list)
    for line in LineSplitter().feed(head)[0]:
        text = line.decode(errors="replace")
        prefix = text[: launcher_prefix(text[:200]).end]
        # A time in the prefix differs from line to line.
        by_process[re.sub(r"\d\d:\d\d:[\d.,]+", "", prefix)].append(text[len(prefix) :].rstrip())
    settings: dict[str, Any] = {}
    for fields in islice((each for lines in by_process.values() for each in _prints(lines)), MAX_PRINTS):
        settings |= {name: value for name, value in fields.items() if name not in settings}
    return settings


def _prints(lines: list[str]) -> Iterator[dict[str, Any]]:
    """The settings in each print, which are none for a dict of something else."""
    following = 0
    for at, line in enumerate(lines):
        if at < following:
            continue
        if _MEGATRON_START in line:
            yield _dotted_list(lines[at + 1 :])
        elif (opening := _OPENING.search(line)) and opening.start() <= _MAX_TITLE_CHARS:
            title, text = line[: opening.start()], line[opening.end() :]
            items, count = _items(text, lines[at + 1 : at + MAX_PRINT_LINES])
            following, fields = at + count, fields_of(items)
            heading = title if title.strip() else lines[at - 1] * (at > 0)
            is_named = opening["kind"] or _TITLE.search(heading[-40:])
            is_own = not _NOT_THE_SCRIPTS.search(title) and (opening["kind"] or not _CALL.search(title))
            yield fields if is_own and _are_settings(fields, bool(is_named)) else {}


def _items(opening: str, later: list[str]) -> tuple[list[str], int]:
    """The items of the print that opens with this text, and how many lines it takes."""
    if opening == "(" and ")" in later and later[0][:1].strip():
        # The Trainer prints an argument on each line, and its texts without quotes.
        block = later[: later.index(")")]
        return [line.removesuffix(",") for line in block], len(block) + 2
    text = "\n".join([opening, *later])[:MAX_PRINT_CHARS]
    items, end = items_in(text)
    return items, 1 + text.count("\n", 0, end)


def _dotted_list(lines: list[str]) -> dict[str, Any]:
    end = next((at for at, line in enumerate(lines) if _MEGATRON_END in line), 0)
    return {each[1]: value_of(each[2]) for each in map(_DOTTED.search, lines[:end]) if each}


def _are_settings(fields: dict[str, Any], is_named: bool) -> bool:
    """Without a title, a dict needs a well-known setting, or several beside what may be a reading."""
    numbers = (name for name, value in fields.items() if re.fullmatch(r"[\d.e+-]+|nan", str(value)[:40]))
    needed = _KNOWN_BESIDE_A_READING if any(map(_READING_NAME.search, numbers)) else 1
    known = sum(bool(_SETTING_NAME.search(name)) for name in _names(fields))
    return is_named or (len(fields) > 1 and known >= needed)


def _names(fields: dict[str, Any]) -> Iterator[str]:
    for name, value in fields.items():
        yield name
        yield from _names(value) if isinstance(value, dict) else ()
