"""Lines that say something of the job and hold no reading: greetings, totals, resumes and endings."""

import re

from parsers.prefixes import Span

_COUNT = r"\d{1,3}(?:,\d{3}){1,4}(?!\d)|\d{1,12}"
_IS = r"['\"]?(?:\ {0,60}(?:[:=]|\.{3,80}|\|)\ {0,60}|\ {1,4}\(?)"
_END = r"(?![\d.]?\d|\w|\ ?[*/+])"
_HOST = r"(?!cuda|gpu\b|cpu|device|node\b|host\b|local|rank|port|the\b)(?P<host>[a-z][\w.-]{0,62}\w)"
_PATTERNS = [
    re.compile(pattern, re.VERBOSE | re.IGNORECASE)
    for pattern in (
        rf"""(?<![\w-])(?<!local\ )(?<!node\ )(?:(?:global[_\ ])?rank|am\ worker|from\ process)[\ :=]{{1,2}}(?P<rank>\d{{1,7}})
            (?:\ ?/\ ?|\ of\ |\ out\ of\ )(?P<world>\d{{1,7}})\b(?:,?\ (?:running\ )?on\ (?:host\ |node\ )?{_HOST})?""",
        rf"""\b(?:running\ on|hello\ from|i\ am|initiali[sz]ed|starting)\ rank[\ :=]{{1,2}}(?P<rank>\d{{1,7}})\b
            (?:\ on\ (?:host\ |node\ )?{_HOST})?""",
        r"GLOBAL_RANK:\ (?P<rank>\d{1,7}),\ MEMBER:\ \d{1,7}/(?P<world>\d{1,7})",
        r"distributed\ init\ \(rank\ (?P<rank>\d{1,7})\)",
        rf"(?<![a-z_-])(?<!parallel\ )(?<!local\ )(?:dist_|--)?world[_\ ]?size{_IS}(?P<world>\d{{1,7}}){_END}",
        r"Starting\ with\ (?P<world>\d{1,7})\ processes",
        r"(?<![\w-])num_gpus_per_node:\ (?P<per_node>\d{1,3})$",
        r"(?<![\w-])num_nodes:\ (?P<nodes>\d{1,6})$",
        rf"""(?<![a-z_])(?<!warmup\ )(?<!eval\ )(?<!val\ )
            (?:(?:max|total|num)[_\ -](?:train(?:ing)?[_\ -]|optimization\ )?(?:steps|iters|iterations|updates?)
              |train(?:ing)?[_.-](?:steps|iters))
            {_IS}(?P<total>{_COUNT}){_END}""",
        r"\bSLURM_JOB_?ID[=:\ ]{1,2}(?P<job>\d{1,12})\b",
        r"""(?P<resume>\bresum(?:ed|ing)\b[^|]{0,40}?(?:\bfrom\b|\bat\ (?:step|epoch|iter)|checkpoint)
            |\b(?:loaded|loading|restor(?:ed|ing))\ (?:the\ )?(?:checkpoint(?!\ shards)|states\ from)
            |DUE\ TO\ JOB\ REQUEUE)""",
        r"""(?P<finished>(?<![\w-])(?<!pre\ )training\ (?:is\ |has\ )?(?:completed?|finished|done)\b(?!\ for)
            |\b(?:finished|done)\ training\b(?!\ (?:for|epoch|on|step))|Trainer\.fit.\ stopped:\ .max_
            |train_runtime.{1,300}train_loss['"]|train_loss['"].{1,60}train_runtime)""",
    )
]
_MAY_STATE = re.compile(
    r"rank|world|worker|process|num_|steps|iter|update|slurm_job|resum|load|restor|requeue|train"
)
_PARTIAL = re.compile(
    r"epoch[ :]*\d|fold|stage|phase|task|tokenizer|\b(?:if|when|until|after|not)\b(?! training is)|print|#"
)


def read_statements(text: str) -> dict[str, Span]:
    """Where a line gives any of: rank, world, host, per_node, nodes, total, job, resume, finished."""
    lower = text.lower()
    if not _MAY_STATE.search(lower):
        return {}
    found: dict[str, Span] = {}
    for pattern in _PATTERNS:
        if match := pattern.search(text):
            found = {name: match.span(name) for name, value in match.groupdict().items() if value} | found
    if "finished" in found and _PARTIAL.search(lower):
        del found["finished"]
    return found
