"""Joins the folders of one run's TensorBoard event files: those of its ranks, and those of its series."""

import re
from collections import defaultdict
from dataclasses import replace
from operator import itemgetter
from pathlib import Path

from dmon.discovery.event_peek import peek_events_start
from dmon.discovery.event_writers import MANY_FILES, assign_attempts_and_ranks, process_of
from dmon.discovery.groups import FileGroup, GroupedFile
from dmon.discovery.walk import FileEntry
from parsers.detect import TagContext

# Six digits stay below the limit on ranks.
_RANK_FOLDER = re.compile(r"(?:global_?)?rank[._-]?(\d{1,6})", re.IGNORECASE)
_RANK_SUFFIX = re.compile(r"rank[._-]?(\d{1,6})$", re.IGNORECASE)
# Keras writes to `train` and `validation`, and so do many scripts with a writer for each.
_TRAIN_FOLDERS = ("train", "training")
_EVAL_FOLDERS = ("val", "valid", "validation", "eval", "test", "dev")
# tensorboardX makes a folder of each part of a tag, and of the key.
_MAX_SERIES_DEPTH = 4


def group_event_files(entries: list[FileEntry], root: Path) -> list[FileGroup]:
    """A run for each folder with event files, other than the subfolders that belong to one."""
    folders: dict[Path, list[FileEntry]] = defaultdict(list)
    for entry in entries:
        folders[entry.path.parent].append(entry)
    with_rank_0 = {folder.parent for folder in folders if _rank_of(folder) == 0}
    groups: dict[Path, FileGroup] = {}
    for folder, files in folders.items():
        owner, series = _owner_and_series(folder, folders, root)
        # Without a rank 0, `rank8` and `rank16` are more likely the sizes of LoRA adapters in different jobs.
        rank = _rank_of(owner) if owner != root and owner.parent in with_rank_0 else None
        owner = owner if rank is None else owner.parent
        members = groups.setdefault(owner, FileGroup(owner, "", is_text=False)).members
        for entry in files:
            suffix = _RANK_SUFFIX.search(entry.name)
            order = tuple(map(int, re.findall(r"\d{1,18}", entry.name)))
            tags = None if series is None else TagContext(series)
            members.append(
                GroupedFile(entry, "log", int(suffix[1]) if suffix else rank, order=order, tags=tags)
            )
    for group in (group for group in groups.values() if len(group.members) > 1):
        by_process: dict[str, list[GroupedFile]] = defaultdict(list)
        for member in sorted(group.members, key=lambda member: (member.order, member.entry.path)):
            by_process[process_of(member)].append(member)
        group.members = [each for own in by_process.values() for each in _with_one_tag_for_each_meaning(own)]
        assign_attempts_and_ranks(group)
    return list(groups.values())


def _rank_of(folder: Path) -> int | None:
    return int(found[1]) if (found := _RANK_FOLDER.fullmatch(folder.name)) else None


def _owner_and_series(
    folder: Path, folders: dict[Path, list[FileEntry]], root: Path
) -> tuple[Path, str | None]:
    """The folder of the run, and for a subfolder, the word that tells its tags from the others'."""
    above = [each for each in folder.parents[:_MAX_SERIES_DEPTH] if each.is_relative_to(root)]
    if folder == root or not above:
        return folder, None
    for owner in (each for each in above if each in folders):
        # `add_scalars("loss", {"train": …})` logs the tag `loss`, and nothing else, into `loss_train`.
        tags = {tag for entry in folders[folder] for tag in peek_events_start(entry).spans}
        name = str(folder.relative_to(owner))
        for prefix in (each for tag in tags for each in (f"{tag.replace('/', '_')}_", f"{tag}/")):
            if len(tags) == 1 and name.startswith(prefix):
                return owner, name.removeprefix(prefix)
    trains, evaluates = (
        any(above[0] / name in folders for name in each) for each in (_TRAIN_FOLDERS, _EVAL_FOLDERS)
    )
    if folder.name in _TRAIN_FOLDERS and evaluates:
        return above[0], ""
    if folder.name in _EVAL_FOLDERS and (trains or above[0] in folders):
        return above[0], folder.name
    return folder, None


def _with_one_tag_for_each_meaning(members: list[GroupedFile]) -> list[GroupedFile]:
    """A process's files are parsed apart, and each would take its loss, say `loss/kl`, for the run's."""
    if len(members) == 1 or (len(members) > MANY_FILES and not any(each.tags for each in members)):
        return members
    claims = [_best_tags(member) for member in members]
    holders: dict[str, tuple[int, str]] = {}
    for name, claim in (each for own in claims for each in own.items()):
        holders[name] = max(holders.get(name, claim), claim, key=itemgetter(0))
    marked = []
    for member, own in zip(members, claims, strict=True):
        if outranked := frozenset(name for name, claim in own.items() if claim != holders[name]):
            member = member._replace(tags=replace(member.tags or TagContext(), outranked=outranked))
        marked.append(member)
    return marked


def _best_tags(member: GroupedFile) -> dict[str, tuple[int, str]]:
    return peek_events_start(member.entry).best_tags(member.tags.series if member.tags else "")
