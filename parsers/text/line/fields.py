"""Finds the numbers in a line, each with the name and the unit printed beside it."""

import re
from dataclasses import dataclass, replace

from parsers.formats import FORMATS
from parsers.lines.prefixes import Span, launcher_prefix
from parsers.vocabulary import BYTES_IN, EVAL_WORDS, SECONDS_IN, in_english, key_of

# Replaces text that is left out of a line, so that positions stay the same and no name spans it.
GAP = "\x1f"
# Names are short; looking no further back keeps the work on a line in proportion to its length.
_MAX_NAME_LENGTH = 90
MAX_NAME_WORDS = 6

_MULTIPLES = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_WHOLE = r"(?:\d{1,3}(?:,\d{3}){1,6}(?!\d)|\d{1,320})"
_DECIMAL = rf"[-+]?(?:{_WHOLE}(?:\.\d{{1,60}}|\.(?=e[-+]\d))?|\.\d{{1,60}})(?:e[-+]?\d{{1,3}})?"
NUMBER = rf"(?:{_DECIMAL}|(?<!of\ )(?<!or\ )[-+]?(?:nan|inf(?:inity)?)(?=ms\b|[^a-z_]|$))"
_RATE = (
    r"(?:tok(?:en)?s?|words|samples?|examples?|images?|imgs?|seqs?|it|iters?|steps?|batch(?:es)?)"
    r"(?:\ ?/\ ?|\ per\ )s(?:ec|econd)?(?:(?:/|\ per\ )(?:gpu|device))?|tps"
    r"|(?:us|ms|s|secs?)/(?:it|iter|step|batch|epoch)|/s(?:ec)?(?:/gpu)?"
)
_LONG_TIME = r"(?:days?|hours?|hrs?|minutes?|mins)(?!\ ?[:=])"
_FIELD = re.compile(
    rf"""
    (?=[-+.\d]|nan|inf)  # only for speed
    (?:(?<![\w.@])(?<![a-z\d]-)(?<![a-z]/)|(?<=step|iter|poch)(?=\d)|(?<=loss)(?=\d+\.\d))
    (?P<number>{NUMBER})(?!\.?\d)
    (?:\]?(?:\ {{0,8}}/\ {{0,12}}|\ of\ )\[?(?P<total>{_DECIMAL})(?![.\d]))?
    (?P<multiple>[kmbgt](?![a-z])|\ k(?=\ ?tok))?
    (?:(?P<space>\ ?)
       (?P<unit>%|(?:{_RATE}|[kmgt]i?b|bytes|[mu]s|s|secs?|seconds|min|h|it|tflops|db|{_LONG_TIME})(?![\w/])))?
    (?:(?:(?:st|nd|rd|th)[\ -])?(?P<counts>epoch|batch|step|iter)\b|(?![a-z\d_]))
    (?:\ {{0,2}}\(\ {{0,6}}(?P<average>{NUMBER})(?P<aside>[%z]?)\))?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_NOISE = re.compile(
    r"""
    (?![a-z](?<=[a-z]{2}))(?:                                            # for speed, never within a word
    (?<![\w.])\d{1,4}:\d\d(?::\d\d)?(?:[.,]\d{1,9})?(?![\d/])            # clock times and durations
    |(?<![\w.])(?:\d{1,4}[dhm][\ :]?){1,3}\d{1,2}(?:\.\d{1,9})?[hms]\b        # `1h 14m`
    |^[\x1f\ ]*wandb:\ .*                                                 # W&B's summary repeats old readings
    |(?<![\d.])\d{1,3}%\|\||\[[=>.\ \#-]{5,100}\]                           # bars
    |(?<![^\s=:'"(\[])(?:~|\.{1,2}|\w{2,8}:/)?/[\w.-]{1,80}/[^\s,'"]{0,400} # paths
    |(?<![\w./=-])[\w./=-]{1,200}\.(?:py|cc|cpp|pt|pth|ckpt|bin|json|safetensors|tar|h5)\b
       (?:[:(\[\ ]{1,2}(?:line:)?\d{1,5}(?=[\]):\ ]))?
    |\b(?:info|warning|warn|debug)\b(?::[\w.]{1,60}:(?=\S))?
    |\b(?:device=.)?cuda:\d{1,2}|\bgrad_fn=<\w{1,40}>
    |(?<=\[)[a-z_]{1,30}\.[\w.]{1,60}:\d{1,5}(?=[,\]])                     # a logger and its line
    |(?<![\w.])[\w.]{1,80}:[\w<>]{1,60}:\d{1,5}(?=\ -\ )                # loguru's
    |(?<![\w.])\d{1,9}-(?=\d{1,9}\ ?(?:batch|step|iter))                 # the start of `1-50batch`
    |(?<=\x1f)\ {1,8}\d{1,20}\ (?=[\w.]{1,60}:\d{1,5}\])                  # glog's thread
    |\\u001b\[[\d;]{0,20}m                                             # a colour code in a JSON string
    |\bpid[=:]\ ?\w{1,12}|\b\d{4}-\d\d-\d\d\b
    """
    + "".join(f"|(?-x:{pattern})" for each in FORMATS for pattern in each.noise)
    + ")",
    re.VERBOSE | re.IGNORECASE,
)
# The sign before it, and hexadecimal digits that are no number, no word and no name of a value.
_ID = re.compile(
    r"""[ =:'"(\[](?=[\da-f]{8})(?<!on )(?<!host )(?<!node )"""
    r"""(?!\d+(?:e\d{1,3}|b)?\b(?!-[\da-f]{4}-)|[a-f]+\b)"""
    r"""[\da-f]{8,64}(?:-[\da-f]{4,12}){0,4}(?![\w/.-]|['"]? ?[:=])"""
)
# Matched on the reversed text before a number: the separator (such as `: ` or `=tensor(`), then the name.
_REVERSED_NAME = re.compile(
    r"(?P<separator>(?i:\((?:rosnet|yarra|\d\dtaolf\.pn)|>-|[\s:='\"\[(#*~]|\.{2,})*)"
    r"(?a:(?:[\])](?P<note>[^()\[\]|]{1,20})[(\[] ?)?(?P<name>(?:[\w/@.%+]|-(?! )| (?![ -]))*))"
)
_NAME_AFTER = re.compile(r" ((?:[a-z]\w{0,20} ?){1,2})(?=[|,\])]|$)", re.IGNORECASE)
_STARTS_A_VALUE = re.compile(r" {0,12}[:=]| {1,12}[-+]?\d")
# The 0 of `lr (group 0)=0.1` is part of a name.
_OPENS_A_NOTE = re.compile(
    r"(?<!step)(?<!iter)(?<!poch)(?<!atch)(?<!loss)(?<=[a-z])"
    r"(?:\(| ?\((?!step|iter|epoch|batch)[a-z]{1,16} )$",
    re.IGNORECASE,
)
_IN_A_NOTE = re.compile(r"\) ?[:=] ?[-+]?\d")
# `Loss at step 100: 0.52`
_LOSS_AT = re.compile(
    r"(\w*(?:loss|cost))_(?:at|after|for|in|of|on)(?:_(?:step|iter|iteration|epoch|(?:mini-?)?batch))?$"
)
_COUNTED_THINGS = re.compile(r" (?:examples|samples|tokens|steps|iterations|batches|epochs)(?= ?:)")
# `| loss | 0.52 |`
_BOXED_PAIR = re.compile(r"(\x1f*\|[^|]{1,80})\|( *[^| ]{1,40} *\| *)")
_PHASE = re.compile(rf"train|training|{EVAL_WORDS}")


@dataclass(frozen=True)
class NumberField:
    """One number of a line."""

    key: str
    span: Span
    # Where its name lies, if that stands before it in this line.
    name_span: Span = (0, 0)
    whole: bool = False
    unit: str = ""
    # What a suffix such as K stands for.
    multiple: float = 1.0
    # The number after a slash, and the one in parentheses.
    total: Span | None = None
    average: Span | None = None
    # True where a colon, an equals sign or a column ties the name to the number.
    tied: bool = False
    end: int = 0


def blank(text: str, span: Span) -> str:
    return text[: span[0]] + GAP * (span[1] - span[0]) + text[span[1] :]


def without_noise(text: str) -> str:
    """The text with gaps for whatever holds digits that are no reading: durations, paths, bars."""
    if not text.isascii():
        text = in_english(text)
    if pair := _BOXED_PAIR.fullmatch(text):
        text = f"{pair[1]}:{pair[2]}"
    return _NOISE.sub(lambda found: GAP * len(found[0]), text)


def without_ids(text: str) -> str:
    """The text with gaps for hashes and UUIDs. A host may have such a name, so those stay."""
    start = launcher_prefix(text[:200]).end if _ID.search(text) else len(text)
    return text[:start] + _ID.sub(lambda found: found[0][0] + GAP * (len(found[0]) - 1), text[start:])


def find_fields(text: str) -> list[NumberField]:
    """The numbers of a line whose noise is gone. A number that nothing names has an empty key."""
    fields: list[NumberField] = []
    position = 0
    while found := _FIELD.search(text, position):
        start = found.start()
        if _IN_A_NOTE.match(text, found.end()) and _OPENS_A_NOTE.search(
            text[max(position, start - 24) : start]
        ):
            found = _FIELD.search(text, found.end()) or found
            start = found.start()
        before = text[max(position, start - _MAX_NAME_LENGTH) : start][::-1].replace(GAP, "|")
        named = _REVERSED_NAME.match(before)
        assert named
        name = " ".join(named["name"][::-1].split()[-MAX_NAME_WORDS:])
        key = key_of(name) if re.search("[A-Za-z]", name) else ""
        # As in `3epoch`.
        key = found["counts"].lower() if found["counts"] else key
        field = _field(found, key)
        if key and found["space"] and "/" in field.unit and _STARTS_A_VALUE.match(text, found.end("unit")):
            # In `loss 2.3 tok/s 1200` the rate is the next number's name.
            field = replace(field, unit="", end=found.start("space"))
        if key:
            tied = any(sign in named["separator"] for sign in (":", "=", ".."))
            field = replace(field, name_span=(start - named.end(), start - named.end("separator")), tied=tied)
            field = with_note(field, (named["note"] or "")[::-1])
        elif not field.total and (after := _NAME_AFTER.match(text, field.end)) and field.unit in ("", "%"):
            field = replace(field, key=key_of(after[1]), end=after.end())
        elif field.unit not in ("", "%", "it"):
            names_itself = field.unit.find("/") > 0 or field.unit in ("ms", "tps")
            field = replace(field, key=key_of(field.unit) if names_itself else "")
        if (
            fields
            and (loss := _LOSS_AT.match(fields[-1].key))
            and (field.key in ("", "is", "was") or _COUNTED_THINGS.match(text, fields[-1].end))
        ):
            # The number before it is a count, whose name may follow it: `Loss after 640 examples: 0.52`.
            counted = fields[-1].key.removeprefix(loss[1]).split("_", 2)[2:] or [field.key]
            fields[-1] = replace(fields[-1], key=counted[0] if counted[0] not in ("is", "was") else "")
            field = replace(field, key=loss[1], tied=True)
        if fields and fields[-1].key.endswith("loss_train") and _PHASE.fullmatch(field.key):
            # `loss train: 2.1, val: 2.3`
            field = replace(field, key=f"{field.key}_loss")
        fields.append(field)
        position = field.end
    return fields


def read_cell(text: str, span: Span, key: str) -> NumberField | None:
    """The number that fills a table's cell."""
    start, end = span
    found = _FIELD.match(GAP * start + text[start:end], start)
    return replace(_field(found, key), average=None, tied=True) if found and found.end() == end else None


def with_note(field: NumberField, note: str) -> NumberField:
    """The field with what its name says in parentheses: a unit, or more of the name."""
    note = note.strip().lower()
    if note == "%" or note in SECONDS_IN or note in BYTES_IN or ("/" in note and not field.unit):
        return replace(field, unit=field.unit or note)
    if _PHASE.fullmatch(note):
        return replace(field, key=f"{note}_{field.key}")
    return replace(field, key=key_of(f"{field.key} {note}")) if note else field


def _field(found: re.Match[str], key: str) -> NumberField:
    # With a total, a suffix that ends the match is the total's.
    multiple = "" if found["total"] else (found["multiple"] or "").strip().lower()
    return NumberField(
        key=key,
        span=found.span("number"),
        whole=found["number"].replace(",", "").isdigit(),
        unit=re.sub(" ?/ ?| per ", "/", (found["unit"] or "").lower()),
        multiple=_MULTIPLES.get(multiple, 1.0),
        total=found.span("total") if found["total"] and not found["multiple"] else None,
        average=found.span("average") if found["average"] and not found["aside"] else None,
        end=found.end(),
    )
