"""What a traceback's shape tells: whether its error was caught, and which error of a chain is the root."""

import re
from dataclasses import replace

from parsers.failures.finding import Finding, Reach

_FRAME = re.compile(r'File "(?P<file>[^"\n]*)", line \d+, in (?P<function>\S+)(?:\n {4,}(?P<code>[^\n]*))?')
_LIBRARY = re.compile(r"/(?:site|dist)-packages/")
_IN_CLEAN_UP = re.compile(r"_run_finalizers|__del__|_exitfunc")
# The call that holds a whole program. No loop of steps stands around it.
_ENTRY_CALL = re.compile(r"(?:main|cli|Fire|launch|spawn)\w*\(|(?:^|[.\s])(?:pre)?(?:train|fit|run|app)\(")
_ENTRY_FUNCTION = re.compile(r"main$|^(?:pre)?train$|^fit$")
# Hydra prints the error that ends a program without the frames above its main function.
_ENDS_THE_PROGRAM = re.compile(r"Error executing job with overrides")
_LAUNCHERS_FRAME = re.compile(r"torch/distributed/(?:launcher/api|elastic/(?:agent|rendezvous)/[\w/]+)\.py")
_IGNORED = re.compile(r"Exception ignored|--- Logging error|[Rr]etrying|Error in atexit")
_WARNING = re.compile(r"\bWARN(?:ING)?\b")
_OF_A_FAILURE = re.compile(r"(?i)fail|error|exception|could ?n[o']t|cannot|unable|skip")
_IN_THREAD = re.compile(r"Exception in thread|^Thread [\w -]{1,60}:")


def reach_of(text: str, lead_in: str) -> Reach:
    """A traceback begins at the frame that caught its error, or at the program's first if none did."""
    if _ENDS_THE_PROGRAM.search(lead_in):
        return "uncaught"
    first, second, *_ = *_FRAME.finditer(text), None, None
    if first is None:
        return "unknown"
    # So Python begins a module's code under `-m`, and a spawned process's.
    if "runpy" in first["file"] or (second and second["function"] == "spawn_main"):
        return "uncaught"
    if first["function"] != "<module>":
        return "caught"
    is_entry = _ENTRY_CALL.search(first["code"] or "") or (
        second and _ENTRY_FUNCTION.search(second["function"])
    )
    # A library's own top level runs only within an import.
    return "uncaught" if is_entry else "caught" if _LIBRARY.search(first["file"]) else "unknown"


def is_dealt_with(text: str, lead_in: str, reach: Reach) -> bool:
    """Whether the program or Python printed the error only in passing, as it does a finalizer's."""
    first = _FRAME.search(text)
    if reach == "uncaught":
        return False
    # Any warning may happen to stand above a script's last traceback.
    is_warned_of = _WARNING.search(lead_in) and (reach == "caught" or _OF_A_FAILURE.search(lead_in))
    return bool(
        is_warned_of or _IGNORED.search(lead_in) or (first and _IN_CLEAN_UP.fullmatch(first["function"]))
    )


def is_in_thread(text: str, lead_in: str) -> bool:
    first = _FRAME.search(text)
    return bool(_IN_THREAD.search(lead_in) or (first and first["file"].endswith("threading.py")))


def is_raised_by_agent(text: str) -> bool:
    """Whether torchrun's own process raised the error, which runs none of the script."""
    return any(_LAUNCHERS_FRAME.search(frame["file"]) for frame in list(_FRAME.finditer(text))[-1:])


def join_chained(earlier: Finding, later: Finding, while_handling: bool) -> None:
    """Make `earlier` stand for both. The root is the first error, unless only the second has a known cause.

    A lost peer or a timeout while an error is handled, as in closing the process group, is no such cause.
    """
    says_more = later.cause != "exception" and not (while_handling and later.role in ("victim", "waiting"))
    is_secondary = "secondary" in later.facts or later.summary == earlier.summary
    if earlier.cause == "exception" and says_more:
        vars(earlier).update(vars(replace(later, chained=replace(earlier, chained=None))))
    else:
        earlier.chained, earlier.facts = later, {**earlier.facts, "led_to": "" if is_secondary else "yes"}
    earlier.fatal, earlier.reach = earlier.fatal or later.fatal, later.reach
    if earlier.role == "hint" and earlier.cause == "exception":
        earlier.role = later.role


def join_inner(outer: Finding, inner: Finding) -> None:
    """Make `outer` stand for the error that it carries from a worker, as after `Original Traceback`."""
    outer.chained = replace(outer, chained=None)
    outer.summary, outer.text, outer.line = inner.summary, inner.text, inner.line
    if outer.cause == "dataloader":
        outer.facts = {**outer.facts, "in_loader": "yes"}
    if inner.role == "own" and inner.cause != "exception":
        outer.cause = inner.cause
