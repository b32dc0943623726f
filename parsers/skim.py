"""A quick search of a file's first and last bytes, by which `dmon` groups files into runs.

It runs on thousands of files before any is parsed, so it looks for a few fixed words and reads no series.
"""

import re
from dataclasses import dataclass

from parsers.detect import HEAD_BYTES, is_binary
from parsers.harness_log.parser import is_harness_log
from parsers.lines.prefixes import OF_WORLD, OWN_RANK
from parsers.vocabulary import COUNTER_WORDS

# How the output of kubectl, sacct, scontrol, dmesg and syslog begins.
_EVIDENCE = re.compile(
    rb"\s*(?:NAME(?:SPACE +NAME)? +READY +STATUS|Name: +\S+\s+Namespace:|LAST SEEN +TYPE|JobID[ |]|JobId=\d"
    rb"|\[ *\d+\.\d{6}\] "
    rb"|\[\w{3} \w{3} +\d+ [\d:]{8} \d{4}\] (?:NVRM|\w+ invoked oom|oom|Out of mem|Memory cg|mlx|pci)"
    rb"|[^\n]{0,60} kernel: )"
)
_JOB_ID = re.compile(rb'"job_id": ?"?([\w.-]{1,40})')
# The rest are for text in lower case.
_ABOUT_A_JOB = re.compile(rf"loss|{COUNTER_WORDS}|episode|rank|traceback|slurm|nccl|torch".encode())
_LOSS = re.compile(rb"loss\W{1,6}(?:\d|nan)")
_STEP = re.compile(rf"(?:{COUNTER_WORDS})\W{{1,12}}(\d{{1,12}})".encode())
_DECLARED = re.compile(rf"{OWN_RANK}(\d{{1,7}})(?:{OF_WORLD}|,? world_size[ =:]{{1,2}})(\d{{1,7}})".encode())
_TAGGED = re.compile(rb"\[rank ?(\d{1,7})\]")
# A rank in torchrun's summary shares its node, and so its file, with all those of a lower local rank.
_SUMMARISED = re.compile(rb"rank +: (\d{1,7}) \(local_rank: (\d{1,3})")
_RENDEZVOUS = re.compile(
    rb"--nnodes[= ](\d{1,5})\b[^\n]{0,300}?--(?:rdzv.endpoint|master.addr)[= ](\S{1,100})"
)


@dataclass(frozen=True)
class FileSummary:
    """What the two ends of a file show."""

    unreadable: bool = False
    harness: bool = False
    # The output of a system tool, which can explain a failure but is never a run.
    evidence: bool = False
    about_a_job: bool = False
    has_loss: bool = False
    last_step: int | None = None
    # The ranks that print `rank 3 of 8` or the like, that world size, and all ranks that wrote to the file.
    declared: frozenset[int] = frozenset()
    world_size: int | None = None
    ranks: frozenset[int] = frozenset()
    # The number of nodes and the endpoint, from a launcher's command line.
    rendezvous: tuple[int, bytes] | None = None
    # Those in the harness's first and last records.
    job_ids: tuple[str, ...] = ()


def skim(name: str, head: bytes, tail: bytes) -> FileSummary:
    """`name` has no `.gz`, and `tail` does not overlap `head`."""
    if is_binary(name, head[:HEAD_BYTES]):
        return FileSummary()
    if is_harness_log(head[:HEAD_BYTES]):
        job_ids = tuple(job.decode() for job in _JOB_ID.findall(head + tail) if job != b"null")
        return FileSummary(harness=True, job_ids=job_ids)
    text = (head + b"\n" + tail).lower()
    declared = [(int(rank), int(world)) for rank, world in _DECLARED.findall(text)]
    own_ranks = frozenset(rank for rank, _ in declared)
    has_loss = bool(_LOSS.search(text))
    steps = _STEP.findall(text[-4096:])
    rendezvous = _RENDEZVOUS.search(text)
    return FileSummary(
        evidence=not has_loss and bool(_EVIDENCE.match(head)),
        about_a_job=bool(_ABOUT_A_JOB.search(text)),
        has_loss=has_loss,
        last_step=int(steps[-1]) if steps else None,
        declared=own_ranks,
        world_size=declared[0][1] if declared else None,
        ranks=own_ranks
        | set(map(int, _TAGGED.findall(text)))
        | {int(rank) - below for rank, local in _SUMMARISED.findall(text) for below in range(int(local) + 1)},
        rendezvous=(int(rendezvous[1]), rendezvous[2]) if rendezvous else None,
    )
