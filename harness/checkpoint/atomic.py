"""Writes a file whole or not at all."""

import errno
import io
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

# Taken before parallel/ patches them.
_replace, unlink = os.replace, os.unlink


def write(target: Path, temporary: Path, fill: Callable[[BinaryIO], object]) -> None:
    try:
        with io.BufferedWriter(io.FileIO(temporary, "wb")) as file:
            fill(file)
        publish(temporary, target)
    except BaseException:
        with suppress(OSError):
            unlink(temporary)
        raise


def publish(temporary: Path, target: Path) -> None:
    """Rename a finished file over the target, whose permissions it takes."""
    with suppress(OSError):
        temporary.chmod(stat.S_IMODE(target.stat().st_mode))
    # Without this, a node that loses power can leave an empty file under the new name.
    with io.FileIO(temporary) as file:
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # A mount that cannot sync.
                raise
    _replace(temporary, target)
