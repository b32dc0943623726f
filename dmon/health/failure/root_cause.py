"""From a job's clues to the one cause. docs/diagnosis.md gives the rules in words."""

import re
import signal

from dmon.health.failure.causes import HAPPENED
from dmon.health.failure.collectives import judge_mismatch, judge_timeout
from dmon.health.failure.evidence import STOP_SIGNALS, Blame, FailureEvidence, signal_of
from dmon.health.failure.messages import from_outside, told
from dmon.health.failure.rank_map import same_host
from dmon.health.findings import Diagnosis
from dmon.health.stacks import place_in
from parsers.failures.finding import Finding

# Where order cannot decide, the cause that explains more goes first.
_DEEPEST_FIRST = (
    "hardware",
    "host_oom",
    "gpu_oom",
    "disk_full",
    "loss_scale_collapse",
    "nan_loss",
    "cuda_error",
    "dataloader",
    "segfault",
    "exception",
    "collective_mismatch",
    "rendezvous",
)
# What a hint can turn a vaguer cause into. An empty cause stands for a victim, a timeout or a bare exit.
_EXPLAINS = {
    "hardware": ("", "cuda_error", "segfault", "killed"),
    "host_oom": ("", "killed", "dataloader"),
    "gpu_oom": ("",),
    "dataloader": ("",),
}
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
# A scaler at its floor skips this many steps in a row only if it will never train again.
OVERFLOWS_AT_FLOOR = 5
_BEFORE_MESSAGE = re.compile(
    r"^.{0,200}(?:with exception|what\(\)|ProcessGroup abort): +|^(?:\w+\.)+(?=\w+: )"
)
# NCCL's first line is its own source file and version. The reason comes later, if at all.
_NCCL_REASON = re.compile(r"NCCL error(?s:.*?)\nLast error:\n(.+)")
# What a pool or a cluster says when one of its processes is killed under it.
_LOST_A_CHILD = re.compile(r"abruptly|unexpectedly|SIGKILL|BrokenProcessPool|WorkerLost|BrokenPipe|EOFError")
_SPEAKS_FOR_ITSELF = ("gpu_oom", "host_oom", "loss_scale_collapse")
# One process can print its traceback this often: through its logger, and again as it exits.
REPRINTS = 2
# The sentence quotes this much of an error's line.
QUOTED_CHARACTERS = 140


def diagnose(failure: FailureEvidence) -> Diagnosis | None:
    clues = [failure.rank_map.placed(clue) for clue in failure.clues]
    outside = sorted(_of(clues, "outside"), key=lambda clue: (clue.cause == "interrupted", clue.host is None))
    causes = [clue for clue in clues if not any(_is_effect(clue, each) for each in outside)]
    waiting = _of(causes, "waiting")
    own = [
        clue
        for clue in _of(causes, "own")
        if not any(_follows(clue, each) for each in waiting[:1]) or _is_slurms(clue)
    ]
    reason = outside[0] if outside and outside[0].cause != "interrupted" else None
    blame = _own_fault(own, clues, failure) or _by_signal(causes, clues, waiting)
    if blame is None and reason and reason.cause == "node_failure":
        return from_outside(reason, failure)
    blame = blame or (
        judge_timeout(waiting, causes, failure.rank_map, failure.single_rank_log) if waiting else None
    )
    if blame is None and reason:
        return from_outside(reason, failure)
    blame = blame or _only_victims(causes, failure) or _bare_exit(causes)
    if blame is None and outside:
        return from_outside(outside[0], failure)
    if blame is None and (
        ended := next((c for c in _of(clues, "exit") if signal_of(c) in STOP_SIGNALS), None)
    ):
        return from_outside(
            Finding("outside", "interrupted", ended.line, "", ended.text, code=ended.code, file=ended.file),
            failure,
        )
    if blame is None and len(floor := [c for c in clues if "scale" in c.facts]) >= OVERFLOWS_AT_FLOOR:
        blame = Blame("loss_scale_collapse", [], f"every step {HAPPENED['loss_scale_collapse']}", floor[-1:])
    return None if blame is None else told(_explained(blame, clues, failure), clues, failure)


def _of(clues: list[Finding], role: str) -> list[Finding]:
    return [clue for clue in clues if clue.role == role]


def _follows(clue: Finding, other: Finding) -> bool:
    if clue.file == other.file:
        return clue.line > other.line
    return clue.time is not None and other.time is not None and clue.time > other.time


def _is_slurms(clue: Finding) -> bool:
    """Slurm reports an OOM kill only when the step is over, however early it happened."""
    return clue.cause == "host_oom" and bool(re.search("srun|oom.kill|OOMKilled|memory limit", clue.summary))


def _is_effect(clue: Finding, outside: Finding) -> bool:
    if _is_slurms(clue) and outside.cause == "interrupted":
        return False
    # In another file with no times, only a stated reason outranks an error.
    unordered = clue.file != outside.file and None in (clue.time, outside.time)
    return _follows(clue, outside) or (
        unordered and outside.cause != "interrupted" and not (clue.fatal and clue.role == "own")
    )


def _own_fault(own: list[Finding], clues: list[Finding], failure: FailureEvidence) -> Blame | None:
    if not own:
        return None
    firsts = list({clue.file: clue for clue in reversed(own)}.values())[::-1]
    if all(clue.time is not None and clue.rank is not None for clue in firsts):
        first = min(firsts, key=lambda clue: clue.time or 0)
    else:
        first = min(firsts, key=lambda clue: _DEEPEST_FIRST.index(clue.cause))
    # A later line of the same process, or of no known one, may name what the first only suffered from.
    lost_a_child = first.cause == "dataloader" or bool(_LOST_A_CHILD.search(first.summary))
    akin = [
        clue
        for clue in own
        if clue is first
        or clue.cause == "hardware"
        or (
            first.cause in ("exception", "dataloader")
            and (clue.rank == first.rank or (_is_slurms(clue) and lost_a_child))
        )
    ]
    cause = min((clue.cause for clue in akin), key=_DEEPEST_FIRST.index)
    first = next(clue for clue in akin if clue.cause == cause)
    if cause == "exception" and "not been initialized" in first.summary:
        first = next((clue for clue in clues if clue.cause == "rendezvous"), first)
        cause = first.cause
    same = [
        clue for clue in own if clue.cause == cause and (cause != "exception" or _gist(clue) == _gist(first))
    ] or [first]
    if cause == "collective_mismatch":
        return judge_mismatch(same) or Blame(
            cause,
            [],
            "the ranks' collectives do not match, and the log does not tell whose is the odd one",
            [first],
        )
    ranks = sorted({clue.rank for clue in same if clue.rank is not None})
    if not ranks and cause not in ("rendezvous", "loss_scale_collapse"):
        ranks = _by_elimination(same, clues, failure)
    first = next((clue for clue in same if clue.rank is not None), next((c for c in same if c.host), first))
    quoted = _quoted(first)
    why = (
        f"raised {quoted}"
        if cause == "exception"
        else HAPPENED[cause] + ("" if cause in _SPEAKS_FOR_ITSELF else f" ({quoted})")
    )
    # Interleaved tracebacks without ranks lend each other their frames.
    agreed = bool(ranks) and all(place_in(clue.text) == place_in(first.text) for clue in same)
    is_sure = len(ranks) == 1 or len(own) == 1 or agreed
    if cause in ("exception", "segfault") and is_sure and (place := place_in(first.text)):
        why = f"{why if cause == 'exception' else HAPPENED[cause]} {place}"
    alike = sum(clue.text.startswith("Traceback") for clue in same)
    return Blame(cause, ranks, why, [first], widespread=not ranks and alike > REPRINTS)


def _quoted(clue: Finding) -> str:
    said = re.sub(_BEFORE_MESSAGE, "", clue.summary)
    if reason := _NCCL_REASON.search(clue.text):
        said = f"an NCCL error: {reason[1].removeprefix('Error: ')}"
    return said[:QUOTED_CHARACTERS].rstrip(". ") + "…" * (len(said) > QUOTED_CHARACTERS)


def _gist(clue: Finding) -> str:
    return re.sub(r"\d+", "", clue.summary)[:60]


def _by_elimination(errors: list[Finding], clues: list[Finding], failure: FailureEvidence) -> list[int]:
    """Whose an error without a rank is: the one rank that ended by itself, or that alone did not time out."""
    first = errors[0]
    if sum(clue.text.startswith("Traceback") and clue.file == first.file for clue in errors) > 1:
        return []
    suffered = {clue.rank for clue in clues if clue.role in ("victim", "waiting")}
    exits = [
        clue
        for clue in _of(clues, "exit")
        if clue.rank not in (None, *suffered) and signal_of(clue) not in STOP_SIGNALS
    ]
    if first.cause == "host_oom" and _is_slurms(first):
        exits = [clue for clue in exits if signal_of(clue) == signal.SIGKILL]
    host = next((clue.host for clue in errors if clue.host), None)
    near: set[int | None] = {
        clue.rank
        for clue in exits
        if first.task in (None, clue.task) and (host is None or same_host(host, clue.host))
    }
    if not near and host and all(map(failure.rank_map.host_of, failure.rank_map.ranks)):
        near = {*failure.rank_map.ranks_on(host)}
    if not near and suffered - {None} and not failure.single_rank_log:
        near = {rank for rank in failure.rank_map.ranks if rank not in suffered}
    return [rank for rank in near if rank is not None] if len(near) == 1 else []


def _by_signal(causes: list[Finding], clues: list[Finding], waiting: list[Finding]) -> Blame | None:
    """A crash, or a SIGKILL that did not come from the launcher."""
    forced = {clue.pid for clue in clues if clue.cause == "ended_by_launcher"} - {None}
    exits = [clue for clue in _of(causes, "exit") if not (waiting and _follows(clue, waiting[0]))]
    suffered = {clue.rank for clue in clues if clue.role in ("victim", "waiting")} - {None}
    for cause, signals in (("segfault", _CRASHES), ("killed", (signal.SIGKILL,))):
        ended = [
            c for c in exits if signal_of(c) in signals and c.pid not in forced and c.rank not in suffered
        ]
        if ended:
            known = [clue for clue in ended if clue.rank is not None]
            why = HAPPENED[cause] + (
                f" ({signal.Signals(signal_of(ended[0]) or 0).name})" if cause == "segfault" else ""
            )
            return Blame(
                cause,
                sorted({clue.rank for clue in known if clue.rank is not None}),
                why,
                known[-1:] or ended[:1],
            )
    return None


def _only_victims(causes: list[Finding], failure: FailureEvidence) -> Blame | None:
    if not (victims := _of(causes, "victim")):
        return None
    if not failure.began and (never_met := [clue for clue in victims if clue.cause == "rendezvous"]):
        return Blame(
            "rendezvous",
            [],
            f"the ranks never met ({_quoted(never_met[0])})",
            never_met[:1],
        )
    suffered = {clue.rank for clue in victims}
    silent_exits = [
        c
        for c in _of(causes, "exit")
        if c.rank not in (None, *suffered) and (c.code or 0) > 0 and not signal_of(c)
    ]
    if None not in suffered and (blame := _bare_exit(silent_exits)):
        return blame
    missing = [rank for rank in failure.rank_map.ranks if rank not in suffered]
    known = (
        len(missing) == 1
        and None not in suffered
        and not failure.single_rank_log
        and failure.rank_map.world_size
    )
    why = (
        "went away without a word, and the others lost it"
        if known
        else "the ranks lost a peer whose own words are not here"
    )
    return Blame("peer_lost", missing if known else [], why, victims[:1])


def _bare_exit(causes: list[Finding]) -> Blame | None:
    exits = [
        clue
        for clue in _of(causes, "exit")
        if clue.code != 0 and signal_of(clue) not in (*STOP_SIGNALS, signal.SIGKILL)
    ]
    if not exits:
        return None
    first = next((clue for clue in exits if clue.rank is not None), exits[0])
    how = (
        "aborted"
        if signal_of(first) == signal.SIGABRT
        else "failed"
        if first.code is None
        else f"exited with code {first.code}"
    )
    return Blame(
        "exception",
        sorted({clue.rank for clue in exits if clue.rank is not None}),
        f"{how}, with no traceback in this log",
        [first],
    )


def _explained(blame: Blame, clues: list[Finding], failure: FailureEvidence) -> Blame:
    vague = blame.cause in ("peer_lost", "collective_timeout") or (
        blame.clues[0].role == "exit" and blame.cause == "exception"
    )
    for cause, explains in _EXPLAINS.items():
        hints = [clue for clue in _of(clues, "hint") if clue.cause == cause]
        if hints and ("" if vague else blame.cause) in explains:
            ranks = sorted({clue.rank for clue in hints if clue.rank is not None}) or (
                [] if vague else blame.ranks
            )
            return Blame(
                cause,
                ranks,
                f"{HAPPENED[cause]} ({hints[0].summary[-QUOTED_CHARACTERS:]})"
                if cause not in _SPEAKS_FOR_ITSELF
                else HAPPENED[cause],
                [hints[0], *blame.clues],
            )
    return blame
