"""Lines that say something of the job and hold no reading: ranks, totals, resumes and endings."""

import re

from parsers.formats import FORMATS
from parsers.lines.prefixes import OF_WORLD, OWN_RANK, Span

_COUNT = r"\d{1,3}(?:,\d{3}){1,4}(?!\d)|\d{1,12}"
_IS = r"['\"]?(?:\ {0,60}(?:[:=]|\.{3,80}|\|)\ {0,60}|\ {1,4}\(?)"
_END = r"(?![\d.]?\d|\w|\ ?[*/+])"
_RANK, _WORLD = r"(?P<rank>\d{1,7})", r"(?P<world>\d{1,7})"
_ON_HOST = (
    r"(?:,?\ (?:running\ )?on\ (?:host\ |node\ )?"
    r"(?!cuda|gpu\b|gpu\d\b|cpu|device|node\b|host\b|local\b|rank|port|the\b)(?P<host>[a-z][\w.-]{0,62}\w))?"
)
# Verbose patterns, for text in lower case.
_GENERAL = (
    rf"(?:(?<!node\ ){OWN_RANK}|from\ process[\ :=]{{1,2}}){_RANK}(?:{OF_WORLD}){_WORLD}\b{_ON_HOST}",
    rf"\b(?:running\ on|hello\ from|i\ am|initiali[sz]ed|starting)\ {OWN_RANK}{_RANK}\b{_ON_HOST}",
    rf"(?<![a-z_-])(?<!parallel\ )(?<!local\ )(?:dist_|ddp_|--)?world[_\ ]?size{_IS}{_WORLD}{_END}",
    rf"""(?<![a-z_])(?<!warmup\ )(?<!eval\ )(?<!val\ )
        (?:(?:max|total|num)[_\ -](?:train(?:ing)?[_\ -]|optimization\ )?(?:steps|iters|iterations|updates?)
          |train(?:ing)?[_.-](?:steps|iters))
        {_IS}(?P<total>{_COUNT}){_END}""",
    rf"(?<![\w.,])(?P<total>{_COUNT})\ (?:max|total)\ (?:steps|iterations)\ *$",
    r"\bslurm_job_?id[=:\ ]{1,2}(?P<job>\d{1,12})\b",
    r"""(?P<resume>\bresum(?:ed|ing)\b[^|]{0,40}?(?:\bfrom\b|\bat\ (?:step|epoch|iter)|checkpoint)
        |\b(?:loaded|loading|restor(?:ed|ing))\ (?:the\ )?checkpoint(?!\ shards)
        |due\ to\ job\ requeue)""",
    r"""(?P<finished>(?<![\w-])(?<!pre\ )training\ (?:is\ |has\ )?(?:completed?|finished|done)\b(?!\ for)
        |\b(?:finished|done)\ training\b(?!\ (?:for|epoch|on|step)))""",
)
_PATTERNS = [re.compile(pattern, re.VERBOSE) for pattern in _GENERAL]
_PATTERNS += [re.compile(pattern) for each in FORMATS for pattern in each.statements]
# For speed, only lines with one of these words are searched. A format's statement must hold one too.
_ANY_SUBJECT = re.compile(
    r"rank|world|worker|process|num_|steps|iter|update|slurm_|resum|load|restor|requeue|train"
)
# With these, the line speaks of one part of the training, or is a script's own text.
_NOT_THE_END = re.compile(
    r"epoch[ :]*\d|fold|stage|phase|task|tokenizer|\b(?:if|when|until|after|not)\b(?! training is)|print|#"
)


def read_statements(text: str) -> dict[str, Span]:
    """Where a line gives any of: rank, world, host, per_node, nodes, total, job, resume, finished."""
    lower = text.lower()
    if not _ANY_SUBJECT.search(lower):
        return {}
    found: dict[str, Span] = {}
    for pattern in _PATTERNS:
        if match := pattern.search(lower):
            found = {name: match.span(name) for name, value in match.groupdict().items() if value} | found
    if "finished" in found and _NOT_THE_END.search(lower):
        del found["finished"]
    return found
