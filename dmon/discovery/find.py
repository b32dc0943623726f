"""Groups the files under a path into runs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from dmon.discovery.files import FoundRuns, RunFile, RunFiles
from dmon.discovery.groups import FileGroup, GroupedFile, kind_of
from dmon.discovery.labels import label_among
from dmon.discovery.launchers import join_launchers
from dmon.discovery.naming import read_name, unrotated, with_date_last
from dmon.discovery.nodes import assign_declared_ranks, join_nodes
from dmon.discovery.peek import (
    LONG_LINE_BYTES,
    has_long_lines,
    is_evidence_name,
    is_other_text,
    peek,
    reads_as_training,
)
from dmon.discovery.torchrun import join_torchrun_nodes
from dmon.discovery.walk import FileEntry, Listing, entry_at, walk
from parsers.events import MAX_RANKS

# A large sweep has some hundred runs. Past this, the oldest are left out.
MAX_RUNS = 2000
# Files whose name does not mark them as logs have their ends read, the newest first, up to this many.
MAX_PEEKS = 2000
# Below this size, a word such as "loss" in those ends is enough to have the whole file read.
_SMALL_BYTES = 1 << 20
# Among this few files, even those named as logs have their ends read, in case one is the kernel's log.
_FEW_FILES = 64

_HARNESS_FILE = re.compile(
    r"rank(?P<rank>\d{1,7})\.(?:(?P<output>out)|jsonl)(?:\.gz)?|node-.+\.jsonl(?:\.gz)?"
)
_ROTATED_FILE = re.compile(r"(?:rank\d+|node-.+)\.jsonl[.-][\d-]+(?:\.gz)?")
_GPU_FILE = re.compile(r"gpus-.+\.jsonl")
_SURELY_A_LOG = re.compile(
    r"\.(?:log|out|err|[oe]\d+)\b|std(?:out|err)|tfevents|^trainer_state\.json$", re.IGNORECASE
)
_LIKELY_A_LOG = re.compile(
    r"(?:log|metric|progress|history|out|^rank\d|^node-|^gpus-).*\.(?:txt|jsonl?|csv)$|^train.*\.txt$",
    re.IGNORECASE,
)
_OTHER_STREAM = {"out": "err", "err": "out", "o": "e", "e": "o"}


def discover(path: Path) -> FoundRuns:
    """The runs at or under a path, which need not exist."""
    if entry := entry_at(path):
        return FoundRuns((_single_file_run(entry),), 1)
    return _group(walk(path), path, explicit=False)


def discover_quickly(folder: Path, limit_s: float) -> FoundRuns:
    """For a folder that may be a whole home folder. Among many files, only those named as logs are opened."""
    listing = walk(folder, limit_s)
    if sum(map(len, listing.folders.values())) > _FEW_FILES:
        for entries in listing.folders.values():
            entries[:] = (e for e in entries if _SURELY_A_LOG.search(e.name) or _LIKELY_A_LOG.search(e.name))
    return _group(listing, folder, explicit=False)


def discover_all(paths: Sequence[Path]) -> list[FoundRuns]:
    """What each path holds. Files of one folder that are named together are grouped as a folder's are."""
    entries = {path: entry_at(path) for path in paths}
    together: dict[Path, list[FileEntry]] = defaultdict(list)
    for file in filter(None, entries.values()):
        together[file.path.parent].append(file)
    found: dict[Path, FoundRuns] = {}
    for path, entry in entries.items():
        if entry is None or len(together[path.parent]) == 1:
            found[path] = discover(path)
        elif entry is together[path.parent][0]:
            files = together[path.parent]
            found[path] = _group(Listing({path.parent: files}, len(files)), path.parent, explicit=True)
    return list(found.values())


def _group(listing: Listing, root: Path, explicit: bool) -> FoundRuns:
    """With `explicit`, the user named each file, so none is skipped as unrelated."""
    groups: list[FileGroup] = []
    loose: list[FileEntry] = []
    for folder, entries in listing.folders.items():
        harness, others = _harness_run(folder, entries)
        groups += [harness] if harness else []
        # Only a file's own start records tell its attempts, so a rank's log cannot be read in pieces.
        if harness and (rotated := [entry for entry in others if _ROTATED_FILE.fullmatch(entry.name)]):
            listing.notices.append(f"{rotated[0].path} was rotated away, and is read only if you name it.")
            others = [entry for entry in others if not _ROTATED_FILE.fullmatch(entry.name)]
        loose += others
    gpu_files = [entry for entry in loose if _GPU_FILE.fullmatch(entry.name)]
    loose = [entry for entry in loose if not _GPU_FILE.fullmatch(entry.name)]
    logs, evidence = _logs_and_evidence(loose, root, listing.notices, explicit)
    groups = join_launchers(groups + _group_by_name(logs, root), root)
    groups += _assign_gpu_files(groups, gpu_files)
    groups.sort(key=lambda group: -group.modified)
    if len(groups) > MAX_RUNS:
        listing.notices.append(f"{root} holds {len(groups):,} logs; only the newest {MAX_RUNS:,} are read.")
        del groups[MAX_RUNS:]
    _assign_evidence(groups, evidence, root)
    return FoundRuns(
        _one_for_each_path(groups, root), listing.files_seen, tuple(listing.notices), not explicit
    )


def _one_for_each_path(groups: list[FileGroup], root: Path) -> tuple[RunFiles, ...]:
    """Of two formats in one folder, keep the harness's, else the first by name, so the choice is stable."""
    runs = {group: group.as_run(root) for group in groups}
    best_first = sorted(groups, key=lambda group: (not group.is_harness, runs[group].files[0].path))
    kept = {runs[group].path: group for group in reversed(best_first)}
    return tuple(run for group, run in runs.items() if kept[run.path] is group)


def _single_file_run(entry: FileEntry) -> RunFiles:
    """The file, with the same job's other stream if that lies beside it."""
    folder = entry.path.parent
    named = read_name(entry.path, folder)
    twin_name = re.sub(
        r"(?<=\.)(?:out|err)(?=$|\.gz$)|(?<=\.)[oe](?=\d+$)", lambda end: _OTHER_STREAM[end[0]], entry.name
    )
    twin = entry_at(folder / twin_name) if twin_name != entry.name else None
    entries = [entry] if twin is None else [entry, twin] if named.is_stderr else [twin, entry]
    job_id = named.job_id or (next(reversed(peek(entry).job_ids), None) if ".jsonl" in entry.name else None)
    files = tuple(RunFile(each.path, rank=named.rank) for each in entries)
    label = label_among([entry]) if ".jsonl" in entry.name.lower() and peek(entry).harness else None
    modified = max(each.modified for each in entries)
    job_ids = (job_id,) if job_id else ()
    kind = kind_of(entry.name, is_table=bool(named.table_kind))
    last = entries[-1]
    return RunFiles(last.path, last.name, files, modified, job_id, (), label, job_ids, kind, tuple(entries))


def _harness_run(folder: Path, entries: list[FileEntry]) -> tuple[FileGroup | None, list[FileEntry]]:
    """The harness's run in a folder, and the folder's other files."""
    members, others = [], []
    for entry in entries:
        found = _HARNESS_FILE.fullmatch(entry.name)
        if found and int(found["rank"] or 0) < MAX_RANKS:
            rank = int(found["rank"]) if found["rank"] else None
            members.append(GroupedFile(entry, "output" if found["output"] else "log", rank))
        else:
            others.append(entry)
    written = [member for member in members if member.role == "log" and member.entry.size]
    # The launcher's file is short, so both its ends hold the job id of every attempt.
    firsts = sorted(written, key=lambda member: -1 if member.rank is None else member.rank)[:2]
    peeks = [peek(member.entry) for member in firsts]
    is_other_format = peeks and not any(each.harness or each.unreadable for each in peeks)
    if is_other_format or not any(member.role == "log" for member in members):
        return None, entries
    job_ids = next((each.job_ids for each in peeks if each.job_ids), ())
    return FileGroup(folder, "", members, job_ids, is_text=False, is_harness=True), others


def _logs_and_evidence(
    entries: list[FileEntry], root: Path, notices: list[str], explicit: bool
) -> tuple[list[FileEntry], list[FileEntry]]:
    """The files that may be logs, and those that are evidence."""
    logs: list[FileEntry] = []
    evidence: list[FileEntry] = []
    doubtful: list[FileEntry] = []
    few = len(entries) <= _FEW_FILES
    for entry in entries:
        by_name = is_evidence_name(entry.name) and len(evidence) < MAX_PEEKS and not peek(entry).has_loss
        if by_name or (few and entry.name.endswith(".log") and peek(entry).evidence):
            evidence.append(entry)
        elif explicit or _SURELY_A_LOG.search(entry.name):
            logs.append(entry)
        else:
            doubtful.append(entry)
    if len(doubtful) > MAX_PEEKS:
        notices.append(f"{root} holds {len(doubtful):,} possible logs; only {MAX_PEEKS:,} were tried.")
        doubtful.sort(key=lambda entry: (not re.search("log|train|metric", entry.name), -entry.modified))
    undecided: list[Path] = []
    for entry in doubtful[:MAX_PEEKS]:
        seen = peek(entry)
        if seen.evidence:
            evidence.append(entry)
        elif seen.harness or (seen.about_a_job and _may_be_a_log(entry)):
            logs.append(entry)
        elif has_long_lines(entry) and not is_other_text(entry):
            undecided.append(entry.path)
    if undecided:
        others = f" The same holds for {len(undecided) - 1:,} more." if len(undecided) > 1 else ""
        notices.append(
            f"{min(undecided)} has lines longer than {LONG_LINE_BYTES // 1024} kB, too long to tell whether"
            f" it is a log, and is read only if you name it.{others}"
        )
    return logs, evidence


def _may_be_a_log(entry: FileEntry) -> bool:
    if is_other_text(entry):
        return False
    return (
        entry.size < _SMALL_BYTES
        or reads_as_training(entry)
        or (peek(entry).has_loss and has_long_lines(entry))
    )


def _group_by_name(logs: list[FileEntry], root: Path) -> list[FileGroup]:
    groups: dict[tuple[Path, str, str], FileGroup] = {}
    paths = {entry.path for entry in logs}
    for entry in (entry for entry in logs if "tfevents" not in entry.name):
        # Without `train.log` beside them, such names are as often those of different jobs.
        renamed = with_date_last(entry.path)
        is_rotated = renamed != entry.path and unrotated(renamed) in paths
        named = read_name(renamed if is_rotated else entry.path, root)
        key = (named.folder, named.stem, named.table_kind)
        if key not in groups:
            job_ids = (named.job_id,) if named.job_id else ()
            groups[key] = FileGroup(named.folder, named.stem, job_ids=job_ids, is_text=not named.table_kind)
        groups[key].members.append(
            GroupedFile(entry, "log", named.rank, named.attempt, named.is_stderr, named.order)
        )
    texts: dict[Path, list[FileGroup]] = defaultdict(list)
    for (folder, _, kind), group in groups.items():
        if kind == "trainer_state":
            # Each checkpoint's state repeats all the earlier ones.
            group.members = [max(group.members, key=lambda member: member.order)]
        if group.is_text:
            texts[folder] += _split_lora_sweep(group)
    joined = [group for together in texts.values() for group in join_nodes(together)]
    for group in joined:
        assign_declared_ranks(group)
    joined = join_torchrun_nodes(joined)
    if event_files := [entry for entry in logs if "tfevents" in entry.name]:
        # Imported here: it compiles the formats' patterns, which would slow every start.
        from dmon.discovery.event_files import group_event_files

        joined += group_event_files(event_files, root)
    return joined + [group for group in groups.values() if not group.is_text]


def _split_lora_sweep(group: FileGroup) -> list[FileGroup]:
    """`rank8` and `rank16`, with no rank below 4, are the sizes of LoRA adapters in different jobs."""
    ranks = {member.rank for member in group.members}
    if len(ranks) < 2 or not all(rank and rank >= 4 and rank.bit_count() == 1 for rank in ranks):
        return [group]
    jobs = {rank: FileGroup(group.folder, f"{group.stem}{rank}") for rank in ranks}
    for member in group.members:
        jobs[member.rank].members.append(member._replace(rank=None))
    return list(jobs.values())


def _assign_gpu_files(groups: list[FileGroup], entries: list[FileEntry]) -> list[FileGroup]:
    """Add what `dmon record` wrote to the runs in its folder. Returns the runs that it forms alone."""
    alone: dict[Path, FileGroup] = {}
    for entry in entries:
        folder = entry.path.parent
        near = [group for group in groups if folder in (group.folder, group.folder.parent)]
        # Only to jobs' logs: with GPU readings added, any text file would count as a run.
        jobs = [group for group in near if not group.is_text or _is_a_job(group)]
        for group in jobs or [alone.setdefault(folder, FileGroup(folder, "", is_text=False))]:
            group.members.append(GroupedFile(entry, order=(-1,)))
    return list(alone.values())


def _is_a_job(group: FileGroup) -> bool:
    return bool(group.job_ids) or any(peek(member.entry).about_a_job for member in group.members[:2])


def _assign_evidence(newest_first: list[FileGroup], entries: list[FileEntry], root: Path) -> None:
    """Give each evidence file to the run that its name or folder points to, or else to the newest nearby."""
    for entry in entries:
        named = read_name(entry.path, root)
        words = set(re.split(r"[._-]", entry.name))
        near = [group for group in newest_first if group.folder.is_relative_to(named.folder)]
        near = near or [group for group in newest_first if group.folder == named.folder.parent]
        meant = [group for group in near if words.intersection(group.job_ids) or group.stem in words - {""}]
        for group in (meant or near)[:1]:
            group.members.append(GroupedFile(entry, "evidence", named.rank, named.attempt))
