"""What a look at the two ends of a file says about it, without reading it through."""

import os
import re
import zlib
from dataclasses import dataclass
from functools import lru_cache

from dmon.discovery.walk import FileEntry
from dmon.follow import open_regular
from parsers.detect import HEAD_BYTES, ReadOptions, choose_parser, is_binary
from parsers.events import RankSeen, Readings, Reparse, Unreadable
from parsers.harness_log.parser import is_harness_log

# Past the start-up lines of most jobs, and enough of the end to hold a launcher's summary.
END_BYTES = 48 * 1024

_EVIDENCE_NAME = re.compile(
    r"(?:^|[._-])(?:dmesg|kern|syslog|journal(?:ctl)?|pods|describe|nvidia-smi|nvidia-bug-report|sacct"
    r"|scontrol|squeue|sinfo|seff)(?:$|[._-])|^error\.json$|^messages$",
    re.IGNORECASE,
)
_EVIDENCE_TEXT = re.compile(
    rb"\s*(?:NAME(?:SPACE +NAME)? +READY +STATUS|Name: +\S+\s+Namespace:|LAST SEEN +TYPE|JobID[ |]|JobId=\d"
    rb"|\[ *\d+\.\d{6}\] "
    rb"|\[\w{3} \w{3} +\d+ [\d:]{8} \d{4}\] (?:NVRM|\w+ invoked oom|oom|Out of mem|Memory cg|mlx|pci)"
    rb"|[^\n]{0,60} kernel: )"
)
_ABOUT_A_JOB = re.compile(rb"loss|step|iter|epoch|rank|traceback|slurm|nccl|torch")
_LOSS = re.compile(rb"loss\W{1,6}(?:\d|nan)")
_STEP = re.compile(rb"(?:step|iter(?:ation)?|epoch)\W{1,12}(\d{1,12})")
_DECLARED = re.compile(
    rb"rank(?<![a-z_]rank)(?<!local rank)[ =:]{1,2}(\d{1,7})(?: of |/|,? world_size[ =:]{1,2})(\d{1,7})"
)
_MENTIONED = re.compile(rb"\[rank ?(\d{1,7})\]")
# A rank in torchrun's summary shares its node, and so its file, with all those of a lower local rank.
_SUMMARISED = re.compile(rb"rank +: (\d{1,7}) \(local_rank: (\d{1,3})")
_MEETING = re.compile(rb"--nnodes[= ](\d{1,5})\b[^\n]{0,300}?--(?:rdzv.endpoint|master.addr)[= ](\S{1,100})")
_JOB_ID = re.compile(rb'"job_id": ?"?([\w.-]{1,40})')


@dataclass(frozen=True)
class Peek:
    unreadable: bool = False
    binary: bool = False
    harness: bool = False
    evidence: bool = False
    about_a_job: bool = False
    has_loss: bool = False
    last_step: int | None = None
    # The ranks that greet in the file, the world size that they give, and all ranks that printed into it.
    declared: frozenset[int] = frozenset()
    world_size: int | None = None
    ranks: frozenset[int] = frozenset()
    # The number of nodes, and where they meet, as a launcher's command line gives them.
    meeting: tuple[int, bytes] | None = None
    # Those of the harness's first and last records.
    job_ids: tuple[str, ...] = ()


def is_evidence_name(name: str) -> bool:
    return bool(_EVIDENCE_NAME.search(name))


def peek(entry: FileEntry) -> Peek:
    """Remembered while the file's size and time stay the same. A failure to read it is not."""
    try:
        return _peek(entry)
    except OSError:
        return Peek(unreadable=True)


@lru_cache(maxsize=1 << 14)
def _peek(entry: FileEntry) -> Peek:
    head, tail = _ends(entry)
    if is_binary(entry.name.removesuffix(".gz"), head[:HEAD_BYTES]):
        return Peek(binary=True)
    if is_harness_log(head[:HEAD_BYTES]):
        return Peek(
            harness=True,
            job_ids=tuple(job.decode() for job in _JOB_ID.findall(head + tail) if job != b"null"),
        )
    text = (head + b"\n" + tail).lower()
    declared = _DECLARED.findall(text)
    has_loss = bool(_LOSS.search(text))
    steps = _STEP.findall(text[-4096:])
    meeting = _MEETING.search(text)
    return Peek(
        evidence=not has_loss and bool(_EVIDENCE_TEXT.match(head)),
        about_a_job=bool(_ABOUT_A_JOB.search(text)),
        has_loss=has_loss,
        last_step=int(steps[-1]) if steps else None,
        declared=frozenset(int(rank) for rank, _ in declared),
        world_size=int(declared[0][1]) if declared else None,
        ranks=frozenset(int(rank) for rank, _ in declared)
        | set(map(int, _MENTIONED.findall(text)))
        | {int(rank) - below for rank, local in _SUMMARISED.findall(text) for below in range(int(local) + 1)},
        meeting=(int(meeting[1]), meeting[2]) if meeting else None,
    )


@lru_cache(maxsize=1 << 12)
def reads_as_training(entry: FileEntry) -> bool:
    """Whether either end of a large file gives readings. A corpus may well hold the word "loss"."""
    for data in read_ends(entry):
        parser = choose_parser(entry.name.removesuffix(".gz"), data[:HEAD_BYTES], ReadOptions())
        try:
            events = parser.feed(data) if parser else []
        except Unreadable:
            continue
        if (
            sum(
                len(each.rows) if isinstance(each, Readings) else isinstance(each, RankSeen | Reparse)
                for each in events
            )
            > 1
        ):
            return True
    return False


def read_ends(entry: FileEntry) -> tuple[bytes, bytes]:
    """The first bytes, and the whole lines among the last ones that those do not include."""
    try:
        return _ends(entry)
    except OSError:
        # Whoever reads the file reports why it cannot be read.
        return b"", b""


def _ends(entry: FileEntry) -> tuple[bytes, bytes]:
    descriptor = open_regular(entry.path)
    try:
        head = os.pread(descriptor, END_BYTES, 0)
        if entry.name.endswith(".gz"):
            return zlib.decompressobj(wbits=31).decompress(head, 2 * END_BYTES), b""
        if entry.size <= 2 * END_BYTES:
            return head + os.pread(descriptor, END_BYTES, len(head)), b""
        tail = os.pread(descriptor, END_BYTES, entry.size - END_BYTES)
        return head, re.split(rb"[\r\n]", tail, maxsplit=1)[-1]
    except zlib.error:
        return b"", b""
    finally:
        os.close(descriptor)
