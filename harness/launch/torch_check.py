"""Refuses a torch that the harness cannot work with.

A container brings its own torch, whatever this package requires.
"""

import re
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from harness.errors import Refusal

# The same as in pyproject.toml.
OLDEST = (2, 6)


class UnsupportedTorch(Refusal):
    """Every launcher of a job usually raises this at once, before they can agree on who reports it."""


def require_version() -> None:
    """Reads the version from torch's files, since an import takes seconds. An unknown version passes."""
    spec = find_spec("torch")
    # A folder named torch with no __init__.py, such as what an uninstall leaves, has no origin.
    if spec is None or spec.origin is None:
        raise UnsupportedTorch(f"{sys.executable} has no torch. Install it, or use the Python that has it.")
    source = ""
    for name in ("version.py", "__init__.py"):
        with suppress(OSError):
            source += Path(spec.origin).with_name(name).read_text(errors="replace")
        if found := re.search(r"""^__version__\b.*= *['"]((\d+)\.(\d+)[^'"]*)""", source, re.MULTILINE):
            if (int(found[2]), int(found[3])) < OLDEST:
                raise UnsupportedTorch(
                    f"{sys.executable} has torch {found[1]} and the harness needs {OLDEST[0]}.{OLDEST[1]} or "
                    "later, so upgrade torch, or run the script without the harness and give dmon its output."
                )
            return


def import_torch() -> ModuleType:
    try:
        return import_module("torch")
    except (ImportError, OSError) as error:
        reason = " ".join(str(error).split())
        raise UnsupportedTorch(f"{sys.executable} cannot import torch, so reinstall it: {reason}") from None


def require_distributed() -> None:
    if not import_torch().distributed.is_available():
        raise UnsupportedTorch(
            f"the torch of {sys.executable} was built without torch.distributed, so install a build that has "
            "it, or run one rank with --nproc 1 --observe."
        )
