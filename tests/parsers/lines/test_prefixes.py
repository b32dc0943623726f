import pytest

from parsers.lines.prefixes import launcher_prefix
from tests.parsers.reading import read

MARKS = [
    "{r}: ",
    " {r}: ",
    "[1,{r}]<stdout>:",
    "[job-1@1,{r}]<stdout>: ",
    "[{r}] ",
    "[rank{r}]:",
    "[default{r}]:",
    "[learner{r}]:",
    "[actor_pool-b{r}]:",
    "[gpu12:{r}]:",
    "[gpu12{r}]:",
    "[learner0|{r}]:",
    "[{r}]<stdout>: ",
    "[1,{r}][gpu12:4711]<stdout>: ",
    "[prterun-gpu12-4700@1,{r}][gpu12:unknown]<stdout>: ",
    "Tue Mar  3 09:00:01 2026[1,{r}]<stdout>:",
    "[Tue Mar  3 09:00:01 2026][1,{r}]<stdout>: ",
    "[Tue Mar  3 09:00:01 2026][{r}]<stderr>: ",
    "[Tue Mar  3 09:00:01 2026]<stdout>: [rank {r}] ",
    "(Worker pid=77, ip=10.0.0.4) [rank{r}]:",
]
MARKS += [
    "[rank {r}] ",
    "[GPU {r}] ",
    "10:00:00 [rank{r}][INFO] ",
    "rank={r} ",
    "7: [rank {r}] ",
    "node01: [Rank {r}/4] ",
]


@pytest.mark.parametrize("mark", MARKS)
def test_each_rank_has_its_own_curve(mark):
    log = read("".join(f"{mark.format(r=r)}step {s} loss {r}.{s}\n" for s in (1, 2) for r in (3, 1)))
    assert {rank: log.get(rank=rank) for rank in log.ranks()} == {1: {1: 1.1, 2: 1.2}, 3: {1: 3.1, 2: 3.2}}


def test_torchruns_local_ranks_under_sruns_nodes_become_global():
    log = read("".join(f"{node}: [default{n}]:step 1 loss {node}.{n}\n" for node in (1, 0) for n in (0, 1)))
    assert {rank: log.get(rank=rank)[1] for rank in log.ranks()} == {0: 0.0, 1: 0.1, 2: 1.0, 3: 1.1}


def test_start_up_lines_give_hosts_and_the_world_size_before_any_loss():
    log = read("Hello from rank 3 of 4 on node02 where there are 2 GPUs\nRunning on rank 1 (local_rank: 1)\n")
    assert (log.hosts, log.facts["world_size"]) == ({3: "node02", 1: None}, 4)


def test_pdsh_gives_the_host_of_a_rank():
    assert read("gpu-07: [rank 9] step 1 loss 2.0\n").hosts == {9: "gpu-07"}


def test_a_line_that_srun_cut_inside_a_number_is_joined_again():
    line = "step 1 |".ljust(1024 - len("loss 2.")) + "loss 2.75"
    log = read(f"0: {line[:1024]}\n1: step 1 | loss 3.5\n0: {line[1024:]}\n")
    assert (log.get(rank=0), log.get(rank=1)) == ({1: 2.75}, {1: 3.5})


@pytest.mark.parametrize("mark", ["[GPU {r}] ", "[1,{r}]<stdout>:"])
def test_two_prints_on_one_line_are_both_read(mark):
    log = read("".join(f"{mark.format(r=r)}step 1 loss {r}.5 ok" for r in (0, 1)) + "\n\n")
    assert (log.get(rank=0), log.get(rank=1)) == ({1: 0.5}, {1: 1.5})


def test_bare_numbers_that_only_rise_are_steps_and_not_ranks():
    log = read("".join(f"{step}: loss 2.0\n" for step in (100, 200, 300, 400)))
    assert (log.ranks(), list(log.get())) == ([0], [100, 200, 300, 400])


def test_an_absurd_rank_number_makes_no_rank():
    assert read("[rank 1000000000000] step 1 loss 2.0\n9999999: step 2 loss 1.0\n").ranks() == [0]


@pytest.mark.parametrize(
    "line",
    [
        "h5py.errors.Closed: x",
        "cv2.error: x",
        "S3UploadError: x",
        "python3.11: x",
        "fit2.py: error: x",
        "[epoch3]: loss 2.0",
        "[Step20]:loss 2.0",
        "[seed42]: loss 2.0",
        "[fit2.py:45]:loss 2.0",
    ],
)
def test_a_class_a_program_or_a_counter_is_no_launchers_mark(line):
    assert launcher_prefix(line).end == 0


def test_open_mpis_detailed_tag_gives_the_host_of_a_rank():
    assert read("[1,5][gpu12.example.org:4711]<stdout>: step 1 loss 2.0\n").hosts == {5: "gpu12.example.org"}
