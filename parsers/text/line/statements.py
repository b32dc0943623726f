"""Lines that say something of the job and hold no reading: ranks, totals, resumes and endings."""

import re
from functools import lru_cache

from parsers.formats import FORMATS
from parsers.lines.prefixes import OF_WORLD, OWN_RANK, Span
from parsers.text.line.endings import find_ending
from parsers.text.line.prose import is_sentence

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
    rf"\bcompleted\ store-based\ barrier\ for\ key:\S{{1,60}}\ with\ {_WORLD}\ nodes",
    r"\b(?:using|(?:training|running)\ (?:on|with))\ (?P<gpus>\d{1,7})\ gpus(?=\W*$)",
    rf"""(?<![a-z_])(?<!warmup\ )(?<!eval\ )(?<!val\ )
        (?:(?:max|total|num)[_\ -](?:train(?:ing)?[_\ -]|optimization\ )?(?:steps|iters|iterations|updates?)
          |total\ number\ of\ (?:training\ )?(?:steps|iterations)|train(?:ing)?[_.-](?:steps|iters))
        {_IS}(?P<total>{_COUNT}){_END}""",
    rf"(?<![\w.,])(?P<total>{_COUNT})\ (?:max|total)\ (?:steps|iterations)\ *$",
    rf"(?<![a-z_.])(?<![a-z]\ )(?:(?:num|max|total|n|scheduled)[_\ -]?)?(?:train[_\ -])?epochs"
    rf"{_IS}(?P<epochs>\d{{1,6}})(?:\.0)?{_END}",
    r"(?:^|[^a-z\ ])\ *(?:max|total):?\ (?P<epochs>\d{1,6})\ epochs\W*$",
    rf"(?<![a-z_])(?:nproc|n_gpus|num_gpus)[_-]per[_-]node{_IS}(?P<per_node>\d{{1,3}}){_END}",
    rf"(?<![a-z_])(?:nnodes|num_nodes){_IS}(?P<nodes>\d{{1,6}})(?!:){_END}",
    r"\b(?:fold|trial|run|seed|repeat|experiment)[\ :\#\[]{1,3}(?P<part>\d{1,4})"
    r"(?:\ ?/\ ?|\ of\ )(?P<parts>\d{1,4})(?![\w/.]\w)",
    r"\bfold\ \#?(?P<part>\d{1,2})\b(?![.,]\d)",
    r"\bslurm_job_?id[=:\ ]{1,2}(?P<job>\d{1,12})\b",
    r"""(?P<resume>\bresum(?:ed|ing)\b[^|]{0,40}?(?:\bfrom\b|\bat\ (?:step|epoch|iter)|checkpoint)
        |\b(?:loaded|loading|restor(?:ed|ing))\ (?:the\ )?checkpoint(?!\ shards)
        |due\ to\ job\ requeue)""",
)
_PATTERNS = [re.compile(pattern, re.VERBOSE) for pattern in _GENERAL]
_PATTERNS += [re.compile(pattern) for each in FORMATS for pattern in each.statements]
# For speed, a pattern is tried only on a line that has one of these words in common with it.
SUBJECTS = (
    r"rank(?!\d*\]:)|world|worker|process|steps|iter(?=s|ations)|update|slurm|resum|load|restor|requeue|train|epochs"
    r"|exiting|nodes|gpus|nproc|fold|trial|run(?![a-z])|seed|repeat|experiment|sigterm|mesh"
)
_SUBJECT = re.compile(SUBJECTS)
# What stands before a name that is one term of a formula, as in `batch * world_size = 64`.
_IN_A_FORMULA = re.compile(
    r"(?:\w ?\*|\w [x/]|\xc3\x97|\btimes|\bper|\bby) ?(?:dist_|ddp_)?world[_ ]?size\W*$"
)
# A section of the settings that is switched off and not yet closed, whose values are unused defaults.
_IN_A_DISABLED_SECTION = re.compile(r"\benabled?['\"]?: false,[^}]*$")


def read_statements(text: str) -> dict[str, Span]:
    """Where a line gives any of these.

    Of the job: rank, world, host, per_node, nodes, gpus, mesh, total, epochs, job, resume.
    Of a job that trains several times, as for each fold: part, parts.
    Of its end: those of `find_ending`, and planned, for an exit before the last step that was asked for.
    """
    lower = text.lower()
    found: dict[str, Span] = {}
    for pattern in _patterns_about(frozenset(_SUBJECT.findall(lower))):
        if match := pattern.search(lower):
            found = {name: match.span(name) for name, value in match.groupdict().items() if value} | found
    for name in found.keys() & {"world", "total", "epochs"} if "rank" not in found else ():
        before = lower[: found[name][0]]
        is_prose = is_sentence(text) and not before.rstrip().endswith(("=", ":"))
        if is_prose or _IN_A_FORMULA.search(before[-60:]) or _IN_A_DISABLED_SECTION.search(before[-400:]):
            del found[name]
    return find_ending(lower) | found


@lru_cache(maxsize=1024)
def _patterns_about(subjects: frozenset[str]) -> list[re.Pattern[str]]:
    return [each for each in _PATTERNS if any(subject in each.pattern for subject in subjects)]
