"""The marks by which launchers and loggers show which process printed a line."""

import re
from dataclasses import dataclass

Span = tuple[int, int]

# `rank 3` and the ` of ` or `/` before the world size, as a process prints them at start-up; in lower case.
OWN_RANK = r"rank(?:(?<=global_rank)|(?<![\w-]rank))(?<!local\ rank)[\ :=]{1,2}"
OF_WORLD = r"\ ?/\ ?|\ of\ |\ out\ of\ "

# A program's own counters and phases, as in `[epoch3]:` and `fold1: `. No role or host is so named.
_COUNTER = "epoch|step|iter|loss|val|test|eval|top|acc|fold|layer|stage|phase|batch"
# An exception's class or a program's name, as in `jinja2.TemplateError: ` and `python3: `.
_NO_HOST = r"python|[\w.-]{0,80}(?:error|exception|warning|\.py|\.sh|\.(?-i:[A-Z][a-z])\w{0,60}):"
_TIME = r"""
    \d{4}-\d\d-\d\dT[\d:.]{8,18}Z\ (?:std(?:out|err)\ [FP]\ )?         # kubectl and docker, with --timestamps
    |\[?(?:\d{4}-\d\d-\d\d[T\ ]|[a-z]{3}\ [\ \d]\d\ )?\d\d:\d\d:[\d.,]{2,12}(?:Z|[+-]\d\d:?\d\d)?\]?\ # ts
     (?=\ {0,6}\d{1,7}:\ |\[\d{1,10},\d{1,7}\][<\[]|\[(?:default|rank)\d
       |\[\d{1,2}\]\ |[a-z][a-z-]{0,30}\d[a-z\d-]{0,40}:\ )
    |\[?[a-z]{3}\ [a-z]{3}\ [\ \d]\d\ \d\d:\d\d:\d\d\ \d{4}\]?(?=<std|\[\S{1,220}<std)         # Open MPI
"""
# A job's number or name and the rank; with `--output tag-detailed` also the host and the pid.
_MPI_TAG = r"""
    \[(?:[\w.@-]{1,100},)?(?P<mpi>\d{1,7})\]
    (?:\[(?:unknown|(?P<mpi_host>[\w.-]{1,100})):(?:unknown|(?P<mpi_pid>\d{1,9}))\])?
"""
# Ray's and SkyPilot's process, and within it those of vLLM.
_RAY_TAG = r"""
    \([\w\ ,.=-]{0,60}pid=(?P<pid>\d{1,8})(?:,\ ip=(?P<address>[\d.]{7,15}))?[^()]{0,60}\)(?:\ |$)
    (?:\(\w{1,60}\ pid=\d{1,8}\)(?:\ |$)){0,3}
"""
# torchrun's role and local rank. It adds no space, so a word after one, as in `[seed42]: loss`, shows a
# program's own label, unless the role is a usual one or the line is Megatron's, which begins with a space.
_TEE_TAG = rf"""
    \[(?:(?P<node>[a-z][a-z.-]{{0,40}}\d[a-z\d.-]{{0,40}})(?<!\.py):
        |default|rank|trainer|worker
        |(?!{_COUNTER}|[\w.|-]+\]:\ (?!iteration)\w)[a-z][\w.-]{{0,60}}?(?=(?<!\d)\d\d?[\]|]|(?<=\d\d)\d\]))
    (?P<tee>(?(node)\d\d?|\d{{1,7}}))(?:\|(?P<teed_rank>\d{{1,7}}))?\]:
"""
_LAUNCHER = re.compile(
    rf"""
    (?:{_TIME})?
    (?:\[pod/(?P<pod>[\w.-]{{1,100}})/[\w.-]{{1,64}}\]\ )?
    (?:(?:{_MPI_TAG}\ ?)?<std(?:out|err|diag)>:\ ?
      |\ {{0,6}}(?P<srun>\d{{1,7}}):(?:\ |$)
      |\[(?P<mpich>\d{{1,4}})\](?:[\ \t]|$)
      |(?=[\w.-]{{2,80}}:\ )(?!{_COUNTER}|train|rank|gpu\d:|{_NO_HOST})
       (?P<host>[a-z][a-z.-]{{0,30}}\d[a-z\d.-]{{0,40}}|\d{{1,3}}(?:\.\d{{1,3}}){{3}}):\ )?
    (?:{_RAY_TAG})?
    (?:{_TEE_TAG})?
    (?:\[rank(?P<rank>\d{{1,7}})\]:)?
    (?:\([\w\ ,.-]{{1,60}}pid=\d{{1,8}}[^()]{{0,60}}\)\ )?             # vLLM's process within a rank
    """,
    re.VERBOSE | re.IGNORECASE,
)
_RANK_TAG = re.compile(
    r"""
    (?:[\[(|,<]\ {0,2}|^\ {0,8}|\ -\ |\]\ )
    (?:(?:global[_\ ]?)?(?:rank|rk)|(?P<device>gpu|cuda|device|local[_\ ]?rank|worker|proc(?:ess)?|r))
    [\ :=_\#-]{0,3}(?P<number>\d{1,7})(?:\ ?(?:/|of)\ ?\d{1,7})?
    (?:\ {0,2}(?:[\])|,>]|:(?!\d)|-\ )|\ (?=epoch|step|iter|loss|train|batch|\[))
    """,
    re.VERBOSE | re.IGNORECASE,
)


@dataclass(frozen=True)
class LauncherPrefix:
    """Where a launcher's marks lie in a line. The program's own text begins at `end`."""

    end: int
    # srun's task or MPI's rank. Where the task is torchrun, it stands for a node.
    task: Span | None = None
    # True where the task is a bare number, which a program may also print for its step.
    bare: bool = False
    # torchrun's tag, which counts within a node.
    local_rank: Span | None = None
    # The global rank, which torch puts before tracebacks and warnings.
    rank: Span | None = None
    host: Span | None = None
    # A torchrun role of the form `--role "$(hostname):"`, which tells the nodes apart.
    node: Span | None = None
    # The process, as Open MPI and Ray give it. Ray leaves out the address of the driver's own node.
    pid: Span | None = None
    address: Span | None = None


_NO_PREFIX = LauncherPrefix(0)


def launcher_prefix(line: str) -> LauncherPrefix:
    """The marks of srun, MPI, pdsh, kubectl, Ray and torchrun at the start of a clean line."""
    found = _LAUNCHER.match(line)
    if not found or not found.end():
        return _NO_PREFIX

    def span(*groups: str) -> Span | None:
        return next((found.span(group) for group in groups if found[group]), None)

    return LauncherPrefix(
        end=found.end(),
        task=span("mpi", "srun", "mpich"),
        bare=bool(found["srun"] or found["mpich"]),
        local_rank=span("tee"),
        rank=span("rank", "teed_rank"),
        host=span("host", "mpi_host", "pod"),
        node=span("node"),
        pid=span("mpi_pid", "pid"),
        address=span("address"),
    )


def rank_tag(text: str) -> re.Match[str] | None:
    """A program's own mark, such as `[rank 3]`, with the rank in the group `number`.

    The group `device` is set where the number may count within a node, as in `[GPU 1]`. Any other mark wins.
    """
    return min(_RANK_TAG.finditer(text, 0, 300), key=lambda tag: bool(tag["device"]), default=None)
