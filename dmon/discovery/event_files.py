"""Joins the folders of one run's TensorBoard event files: those of its ranks, and those of its series."""

import re
from collections import defaultdict
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import TypeAlias

from dmon.discovery.event_peek import peek_events_start
from dmon.discovery.event_writers import MANY_FILES, assign_attempts_and_ranks, loss_tag_of, process_of
from dmon.discovery.groups import FileGroup, GroupedFile
from dmon.discovery.walk import FileEntry
from parsers import names
from parsers.detect import TagContext

# Six digits stay below the limit on ranks.
_RANK_FOLDER = re.compile(r"(?:global_?)?rank[._-]?(\d{1,6})", re.IGNORECASE)
_RANK_SUFFIX = re.compile(r"rank[._-]?(\d{1,6})$", re.IGNORECASE)
# Keras writes to `train` and `validation`, and so do many scripts with a writer for each.
_TRAIN_FOLDERS = ("train", "training")
_EVAL_FOLDERS = ("val", "valid", "validation", "eval", "test", "dev")
# tensorboardX makes a folder of each part of a tag, and of the key.
_MAX_SERIES_DEPTH = 4

# For each name in `names`, the priority and the tag that has it.
_Holders: TypeAlias = dict[str, tuple[int, str]]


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
        group.members = _with_one_tag_for_each_meaning(list(by_process.values()))
        assign_attempts_and_ranks(group)
        _share_the_loss_axis(group)
    _join_hparams(groups)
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


def _share_the_loss_axis(group: FileGroup) -> None:
    """Beside a loss that has steps, a file without the loss keeps its own, even if they stand still."""
    without = [each for each in group.members if each.tags and names.LOSS in dict(each.tags.held)]
    if without and any(map(_loss_step_moves, group.members)):
        marked = {
            each: each._replace(tags=replace(each.tags, has_steps=True)) for each in without if each.tags
        }
        group.members = [marked.get(each, each) for each in group.members]


def _loss_step_moves(member: GroupedFile) -> bool:
    if not (tag := loss_tag_of(member)):
        return False
    first, last = peek_events_start(member.entry).spans[tag]
    return first.step != last.step


def _join_hparams(groups: dict[Path, FileGroup]) -> None:
    """Add the subfolders of `add_hparams` to the run above. Without one, they are the trials of a sweep."""
    results: dict[Path, list[Path]] = defaultdict(list)
    for folder, group in groups.items():
        if folder.parent in groups and all(
            peek_events_start(each.entry).is_hparams for each in group.members
        ):
            results[folder.parent].append(folder)
    for owner, folders in results.items():
        if owner in groups and any(peek_events_start(each.entry).spans for each in groups[owner].members):
            for folder in folders:
                # They are logged at step 0, so they must not join a curve, whatever their tags.
                series = "hparams" if len(folders) == 1 else folder.name
                tags = TagContext(series, frozenset((name, "") for name in names.ALL))
                last = max(each.attempt for each in groups[owner].members)
                groups[owner].members += [
                    each._replace(tags=tags, attempt=last) for each in groups.pop(folder).members
                ]


def _with_one_tag_for_each_meaning(processes: list[list[GroupedFile]]) -> list[GroupedFile]:
    """Files are parsed apart, and each would take its loss, say `loss/kl`, for the run's.

    Each process that trains has its own tags, since a restart may rename them. Others give way to those.
    """
    marked: list[GroupedFile] = []
    others: list[GroupedFile] = []
    of_training: _Holders = {}
    for members in processes:
        if len(members) > MANY_FILES and not any(each.tags for each in members):
            marked += members
        elif names.LOSS in (holders := _holders(members)):
            marked += _marked(members, holders)
            of_training |= holders
        else:
            others += members
    return marked + _marked(others, _holders(others) | of_training)


def _holders(members: list[GroupedFile]) -> _Holders:
    holders: _Holders = {}
    for member in members:
        for name, claim in _best_tags(member).items():
            holders[name] = max(holders.get(name, claim), claim, key=itemgetter(0))
    return holders


def _marked(members: list[GroupedFile], holders: _Holders) -> list[GroupedFile]:
    """Also with the names that a file's start does not claim, since it may do so further on."""
    marked = []
    for member in members:
        own = _best_tags(member)
        if held := frozenset((name, claim[1]) for name, claim in holders.items() if own.get(name) != claim):
            member = member._replace(tags=replace(member.tags or TagContext(), held=held))
        marked.append(member)
    return marked


def _best_tags(member: GroupedFile) -> _Holders:
    return peek_events_start(member.entry).best_tags(member.tags.series if member.tags else "")
