"""The marks by which launchers and loggers show which process printed a line."""

import re
from dataclasses import dataclass

Span = tuple[int, int]

# `rank 3` and the ` of ` or `/` before the world size, as a process prints them at start-up; in lower case.
OWN_RANK = r"rank(?:(?<=global_rank)|(?<![\w-]rank))(?<!local\ rank)[\ :=]{1,2}"
OF_WORLD = r"\ ?/\ ?|\ of\ |\ out\ of\ "

_LAUNCHER = re.compile(
    r"""
    (?:\d{4}-\d\d-\d\dT[\d:.]{8,18}Z\ (?:std(?:out|err)\ [FP]\ )?      # kubectl and docker, with --timestamps
      |\[?(?:\d{4}-\d\d-\d\d[T\ ]|[a-z]{3}\ [\ \d]\d\ )?\d\d:\d\d:[\d.,]{2,12}(?:Z|[+-]\d\d:?\d\d)?\]?\ # ts
       (?=\ {0,6}\d{1,7}:\ |\[\d{1,10},\d{1,7}\]<|\[(?:default|rank)\d
         |\[\d{1,2}\]\ |[a-z][a-z-]{0,30}\d[a-z\d-]{0,40}:\ ))?
    (?:\[pod/(?P<pod>[\w.-]{1,100})/[\w.-]{1,64}\]\ )?
    (?:\[(?:[\w.@-]{1,60}|\d{1,10}),(?P<mpi>\d{1,7})\]\ ?<std(?:out|err|diag)>:\ ?
      |\ {0,6}(?P<srun>\d{1,7}):(?:\ |$)
      |\[(?P<mpich>\d{1,4})\](?:[\ \t]|$)
      |(?!(?:epoch|step|iter|loss|train|val|test|eval|top|acc|fold|layer|stage|phase|rank|gpu\d:|batch))
       (?P<host>[a-z][a-z.-]{0,30}\d[a-z\d.-]{0,40}|\d{1,3}(?:\.\d{1,3}){3}):\ )?
    (?:\[(?:default|rank|trainer|worker)(?P<tee>\d{1,7})\]:)?
    (?:\[rank(?P<rank>\d{1,7})\]:)?
    (?:\([\w\ ,.-]{1,60}pid=\d{1,8}[^()]{0,60}\)\ )?                     # Ray and SkyPilot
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


def launcher_prefix(line: str) -> LauncherPrefix:
    """The marks of srun, MPI, pdsh, kubectl and torchrun at the start of a clean line."""
    found = _LAUNCHER.match(line)
    if not found or not found.end():
        return LauncherPrefix(0)

    def span(*groups: str) -> Span | None:
        return next((found.span(group) for group in groups if found[group]), None)

    return LauncherPrefix(
        end=found.end(),
        task=span("mpi", "srun", "mpich"),
        bare=bool(found["srun"] or found["mpich"]),
        local_rank=span("tee"),
        rank=span("rank"),
        host=span("host", "pod"),
    )


def rank_tag(text: str) -> re.Match[str] | None:
    """A program's own mark, such as `[rank 3]`, with the rank in the group `number`.

    The group `device` is set where the number may count within a node, as in `[GPU 1]`. Any other mark wins.
    """
    return min(_RANK_TAG.finditer(text, 0, 300), key=lambda tag: bool(tag["device"]), default=None)
