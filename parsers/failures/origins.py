"""Parts a line into the process that printed it and the program's own text."""

import re
from functools import lru_cache
from typing import NamedTuple

from parsers.lines.prefixes import launcher_prefix

_AFTER_BAR = re.compile(
    r"\[rank\d+\]:|Traceback \(most|slurmstepd|srun: |Fatal Python|Segmentation fault|Killed$"
)
# A time that a wrapper such as `ts` puts before every line, also those of a traceback.
_STAMPED = re.compile(
    r"\[?\d{4}-\d\d-\d\d[T ][\d:.,]{8,18}\]? (?:\| )?"
    r"(?=\[rank|Traceback|  |Fatal |[\w.]{1,200}(?:Error|Exception):)"
)
# torch adds its mark again each time that a process group is set up.
_REPEATED_MARK = re.compile(r"(\[rank\d{1,7}\]:)(?: ?\1)+")
# Any word is pdsh's name for a host once it has stood before torch's mark or a line of DeepSpeed's launcher.
_LABEL = re.compile(
    r"(?!std(?:out|err))(?P<host>[a-z][\w.-]{1,80}): "
    r"(?P<proof>(?=\[rank\d{1,7}\]:|\[[^\]]{1,40}\] \[\w{1,8}\] \[launch\.py))?"
)
# A launcher's marks lie within this many characters, and at the same places whatever their digits are.
PREFIX_CHARACTERS = 400
_TO_SHAPE = str.maketrans("123456789", "000000000")
_prefix_of_shape = lru_cache(maxsize=256)(launcher_prefix)


class LineOrigin(NamedTuple):
    """The process that printed a line, as far as its prefix tells. An address may stand for the host."""

    rank: int | None = None
    task: int | None = None
    local_rank: int | None = None
    host: str | None = None
    pid: int | None = None


class OriginReader:
    """Reads the lines of one file, in order."""

    def __init__(self) -> None:
        self._hosts: set[str] = set()

    def split(self, line: str) -> tuple[LineOrigin, str]:
        # A progress bar leaves its line open, and the next print is appended to it.
        if "%||" in line and (joined := _AFTER_BAR.search(line, line.index("%||"))):
            line = line[: launcher_prefix(line).end] + line[joined.start() :]
        line = line[stamp.end() :] if (stamp := _STAMPED.match(line)) else line
        line = _REPEATED_MARK.sub(r"\1", line, count=1) if "[rank" in line else line
        prefix, host = _prefix_of_shape(line[:PREFIX_CHARACTERS].translate(_TO_SHAPE)), None
        label = None if prefix.end else _LABEL.match(line)
        if label and (label["proof"] is not None or label["host"] in self._hosts):
            self._hosts.add(host := label["host"])
            prefix = launcher_prefix(line := line[label.end() :])
        if not prefix.end:
            return LineOrigin(host=host), line
        spans = (prefix.rank, prefix.task, prefix.local_rank, prefix.pid)
        rank, task, local, pid = (int(line[slice(*span)]) if span else None for span in spans)
        if span := prefix.host or prefix.node or prefix.address:
            host = line[slice(*span)].removeprefix("slurmstepd-")
        text = line[prefix.end :]
        if prefix.host and text.startswith("rank "):
            return LineOrigin(), line
        # Alone before an error, `[rank3]:` is torch's own mark, and not torchrun's for a role called rank.
        if rank is None and f"[rank{local}]:" in line[: prefix.end]:
            rank, local = local, None
        if rank is not None and not text.startswith("  File"):
            text = text.removeprefix(" ")
        return LineOrigin(rank, task, local, host, pid), text
