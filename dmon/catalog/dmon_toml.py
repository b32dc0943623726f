"""Reads the options for parsing logs, and the headline metric, from the command line and from dmon.toml."""

import sys
from collections.abc import Sequence
from pathlib import Path

from dmon.errors import InputError
from dmon.model.headline import MetricChoice
from parsers.detect import ReadOptions

FILE_NAME = "dmon.toml"
_KEYS = ("patterns", "named_formats", "metric")


def read_options(paths: Sequence[Path], patterns: Sequence[str] = ()) -> ReadOptions:
    """The command line's patterns first, then those of the dmon.toml nearest to the logs."""
    _check(patterns, "")
    file = _find_settings(paths)
    if file is None:
        return ReadOptions(tuple(patterns))
    settings = _load(file)
    if unknown := sorted(set(settings) - set(_KEYS)):
        raise InputError(f"{file}: {unknown[0]!r} is not a setting. The settings are {', '.join(_KEYS)}.")
    written, named_formats = settings.get("patterns", []), settings.get("named_formats", True)
    written = [written] if isinstance(written, str) else written
    if not isinstance(written, list) or not all(isinstance(pattern, str) for pattern in written):
        raise InputError(f"{file}: patterns must be a list of strings, such as ['L=(?P<loss>\\S+)'].")
    if not isinstance(named_formats, bool):
        raise InputError(f"{file}: named_formats must be true or false.")
    _check(written, f"{file}: ")
    return ReadOptions((*patterns, *written), named_formats)


def read_metric(paths: Sequence[Path], given: str | None = None) -> MetricChoice | None:
    """The command line's, or else that of the dmon.toml nearest to the logs."""
    file = _find_settings(paths) if given is None else None
    written = _load(file).get("metric") if file else given
    if written is None:
        return None
    if not isinstance(written, str) or not (choice := MetricChoice.parse(written, file is None)).name:
        where = f"{file}: metric" if file else "--metric"
        raise InputError(f'{where} must be NAME, NAME:max or NAME:min, such as "eval_accuracy:max".')
    return choice


def _find_settings(paths: Sequence[Path]) -> Path | None:
    """The first dmon.toml in a path's folder, in that folder's parent, or in the working folder."""
    try:
        folders = [path if path.is_dir() else path.parent for path in paths]
        # No higher: on a shared machine, the folders further up are other people's.
        places = [*folders, *(folder / ".." for folder in folders), Path()]
        return next((place / FILE_NAME for place in places if (place / FILE_NAME).is_file()), None)
    except OSError:
        return None


def _load(file: Path) -> dict[str, object]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        advice = "Put a pattern in single quotes, which keep backslashes."
        raise InputError(f"{file} is not valid TOML in UTF-8: {error}. {advice}") from None


def _check(patterns: Sequence[str], where: str) -> None:
    if not patterns:
        return
    from parsers.text.line.patterns import BadPattern, compile_pattern

    for pattern in patterns:
        try:
            compile_pattern(pattern)
        except BadPattern as error:
            raise InputError(f"{where}{error}") from None
