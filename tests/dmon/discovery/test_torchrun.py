import os

import pytest

from dmon.discovery.find import discover


def node(root, name, started=0, first_rank=None, out=""):
    """A folder of two workers that write for 100 s. With `first_rank`, the second prints its global rank."""
    for local in (0, 1):
        (folder := root / name / f"attempt_0/{local}").mkdir(parents=True)
        has_rank = local and first_rank is not None
        (folder / "stderr.log").write_text(f"[rank{first_rank + 1}]: slow disk\n" if has_rank else out)
        os.utime(folder / "stderr.log", (1e9 + started + 100,) * 2)
    os.utime(folder.parent, (1e9 + started,) * 2)


def ranks(root):
    runs = discover(root).runs
    return sorted([(file.path.parts[-4][-1], file.rank) for file in run.files] for run in runs)


@pytest.mark.parametrize("job", ["77", "none"])
def test_the_nodes_of_one_job_are_one_run_with_the_ranks_that_they_print(tmp_path, job):
    node(tmp_path, f"{job}_0000_00a", first_rank=4)
    node(tmp_path, f"{job}_0000000b", started=1)
    node(tmp_path, f"{job}_0000000c", first_rank=0)
    assert ranks(tmp_path) == [[("c", 0), ("c", 1), ("b", 2), ("b", 3), ("a", 4), ("a", 5)]]
    assert discover(tmp_path).runs[0].notices == ()


def test_nodes_that_print_no_rank_are_numbered_with_a_notice(tmp_path):
    node(tmp_path, "77_0000000a")
    node(tmp_path, "77_0000000b", out="step 1 loss 2.5\n")
    assert ranks(tmp_path) == [[("b", 0), ("b", 1), ("a", 2), ("a", 3)]]
    assert "print no global rank" in discover(tmp_path).runs[0].notices[0]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"name": "77_0000000a"}, {"name": "78_0000000b"}),
        ({"name": "none_0000000a"}, {"name": "none_0000000b"}),
        ({"name": "77_0000000a"}, {"name": "77_0000000b", "started": 110}),
        ({"name": "77_0000000a", "first_rank": 0}, {"name": "77_0000000b", "first_rank": 0}),
    ],
    ids=["other id", "no id", "one after the other", "same ranks"],
)
def test_other_jobs_folders_stay_apart(tmp_path, first, second):
    node(tmp_path, **first)
    node(tmp_path, **second)
    assert ranks(tmp_path) == [[("a", 0), ("a", 1)], [("b", 0), ("b", 1)]]


def test_one_nodes_folder_alone_has_its_global_ranks(tmp_path):
    node(tmp_path, "77_0000000a", first_rank=6)
    assert ranks(tmp_path) == [[("a", 6), ("a", 7)]]
