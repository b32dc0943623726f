"""MLflow, through the client that its functions, Lightning's logger and the Trainer all call."""

import ast
import re
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from harness.observe.trackers.script_log import ScriptLog

NAME_TAG, PARENT_TAG = "mlflow.runName", "mlflow.parentRunId"
# On these MLflow reads the host's load, and sends on what its autologging took from a framework.
OWN_THREAD = re.compile("mlflow|systemmetrics", re.IGNORECASE)
# Longer parameters stay text.
MAX_LITERAL_CHARS = 1000


def install(log: ScriptLog, module: Any) -> None:
    def log_metric(_: Any, run_id: str, key: str, value: object, *rest: Any, **named: Any) -> None:
        log.add_metrics("mlflow", {key: value})

    def log_param(_: Any, run_id: str, key: str, value: object, *rest: Any, **named: Any) -> None:
        log.add_config({key: value})

    def log_batch(
        _: Any, run_id: str, metrics: Any = (), params: Any = (), tags: Any = (), *rest: Any, **named: Any
    ) -> None:
        if not OWN_THREAD.match(threading.current_thread().name):
            log.add_metrics("mlflow", _by_key(metrics))
        log.add_config({key: _typed(value) for key, value in _by_key(params).items()})
        log.label.set(_by_key(tags).get(NAME_TAG))

    def create_run(
        _: Any,
        experiment_id: str,
        start_time: Any = None,
        tags: Any = None,
        run_name: Any = None,
        **named: Any,
    ) -> None:
        if PARENT_TAG not in (tags or {}):
            log.label.set(run_name or (tags or {}).get(NAME_TAG))

    def set_tag(_: Any, run_id: str, key: str, value: object, *rest: Any, **named: Any) -> None:
        log.label.set(value if key == NAME_TAG else None)

    for note in (log_metric, log_param, log_batch, create_run, set_tag):
        log.before("mlflow", module.MlflowClient, note.__name__, note)
    active_run = getattr(sys.modules.get("mlflow.tracking.fluent"), "active_run", lambda: None)
    if (run := active_run()) and not _is_made_up(run.info.run_name or ""):
        log.label.set(run.info.run_name)


def _by_key(entries: Iterable[Any]) -> dict[str, Any]:
    """An iterator is left for MLflow, since it can be read only once."""
    return {entry.key: entry.value for entry in entries} if isinstance(entries, Sequence) else {}


def _typed(value: object) -> object:
    """Undoes the `str` of `log_params`, so that a number is one and a dict's secrets are found."""
    if isinstance(value, str) and len(value) <= MAX_LITERAL_CHARS and not re.search(r"\\|\d[a-df-z]", value):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return literal if str(literal := ast.literal_eval(value)) == value else value
    return value


def _is_made_up(name: str) -> bool:
    """Such as `bold-crab-412`. Uses the private lists of words in `name_utils`."""
    words = sys.modules["mlflow.utils.name_utils"]
    found = re.fullmatch(r"([a-z]+)-([a-z]+)-\d+", name)
    return bool(found and found[1] in words._GENERATOR_PREDICATES and found[2] in words._GENERATOR_NOUNS)
