"""`dmon.read`: runs for a notebook or a script."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dmon import catalog
from dmon.actions.wide import WideTable, wide_table
from dmon.errors import InputError

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False)
class Run:
    """A run as it stood when it was read. `name`, `state` and `config` are as in `dmon status --json`."""

    name: str
    state: str
    config: dict[str, Any] | None = field(repr=False)
    _table: WideTable = field(repr=False)

    def to_pandas(self) -> "pandas.DataFrame":
        """The table of `dmon export --wide`: a row for each step, and a column for each metric."""
        try:
            import pandas
        except ImportError as error:
            raise ImportError("to_pandas() needs pandas. Install it with `pip install pandas`.") from error
        table = self._table
        columns = {name: table.column(name) for name in table.columns}
        return pandas.DataFrame({"run": self.name, "step": table.steps.astype("int64"), **columns})


def read_runs(path: str | os.PathLike[str]) -> list[Run]:
    # Raises the error that `open` would, also for an empty string, which is "." as a Path.
    os.stat(text := os.path.expanduser(path))  # noqa: PTH111, PTH116
    paths = (Path(text),)
    found = []
    try:
        for opened in catalog.read_runs(catalog.Query(paths, options=catalog.read_options(paths))):
            now = opened.snapshot(time.time())
            found.append(
                (opened.run.last_write, Run(now.name, now.state, now.config, wide_table(opened.run)))
            )
    except InputError as error:
        raise ValueError(str(error)) from None
    return [run for _, run in sorted(found, key=lambda each: -each[0])]
