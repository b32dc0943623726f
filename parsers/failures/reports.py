"""Reads the reports in which a launcher or kubectl spreads one process over several lines."""

import re

from parsers.failures.finding import Finding
from parsers.failures.origins import LineOrigin

_SUMMARY_ROW = re.compile(
    r" {1,4}(host|rank|exitcode) *: (-?[\w.-]{1,100})(?: \((?:local_rank|pid): (\d{1,9})\))?"
)
_POD_NAME = re.compile(r"Name: +([a-z\d][a-z\d.-]{0,250})$")
# MPI launchers wrap a sentence, or name its subject further down. These many lines follow the first.
_WRAPPED = {
    re.compile(
        r"noticed that process rank|has exited due to process rank|^= +(?:RANK|PID) \d|^MPI_ABORT was"
    ): 1,
    re.compile(r"^ +Process name: \["): 1,
    re.compile(r"TE has lost communication with"): 3,
    re.compile(r"^An MPI communication peer"): 6,
}
_MAY_WRAP = re.compile(r"process rank|RUNNING AT|MPI|lost comm|Process name")


def unwrapped(texts: list[str], index: int) -> str:
    """A line, with the following ones that complete it."""
    if not _MAY_WRAP.search(texts[index]):
        return texts[index]
    more = next((count for start, count in _WRAPPED.items() if start.search(texts[index])), 0)
    return " ".join(texts[index : index + 1 + more])


def described_pod(text: str) -> str | None:
    """The pod that the next lines of `kubectl describe` are about."""
    return found[1] if (found := _POD_NAME.match(text)) else None


def is_pod_status(text: str) -> bool:
    return text.lstrip().startswith(("Reason: ", "Message: "))


class TorchrunSummary:
    """torchrun's table of failures, in which one process takes several rows."""

    def __init__(self) -> None:
        self._entry: Finding | None = None
        # The process of the last whole entry, whose traceback may follow.
        self.process = LineOrigin()

    @staticmethod
    def is_row(text: str) -> bool:
        return bool(_SUMMARY_ROW.match(text))

    def read(self, text: str, task: int | None, line: int) -> Finding | None:
        """A process's exit, once its entry is whole."""
        name, value, bracketed = row.groups() if (row := _SUMMARY_ROW.match(text)) else ("", "", "")
        if name == "host":
            self._entry = Finding("exit", "", line, "", text, task=task, host=value, fatal=True)
        elif (entry := self._entry) and bracketed and re.fullmatch(r"-?\d{1,7}", value):
            entry.text += f"\n{text}"
            if name == "rank":
                entry.rank, entry.local_rank = int(value), int(bracketed)
                return None
            entry.code, entry.pid, entry.summary = int(value), int(bracketed), text.strip()
            self._entry, self.process = (
                None,
                LineOrigin(entry.rank, task, entry.local_rank, entry.host, entry.pid),
            )
            return entry
        return None
