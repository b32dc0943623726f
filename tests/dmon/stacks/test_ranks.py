"""Which processes are ranks, in trees that take several nodes or a GPU to stage."""

from dmon.stacks.processes import Process
from dmon.stacks.ranks import find_ranks


def process(pid, parent, variables="", command="python train.py", trains=True):
    threads = {pid: "pt_nccl_watchdg"} if trains else {}
    pairs = dict(each.split("=") for each in variables.split())
    return Process(pid, parent, "python", threads, tuple(command.split()), pairs, {}, True, True)


def ranks_of(*processes):
    return {rank.process.pid: rank.variables.rank for rank in find_ranks(list(processes), lambda _: None)}


def test_lightnings_ranks_on_a_later_node_follow_from_the_ranks_on_a_node():
    node = "NODE_RANK=1 WORLD_SIZE=6"
    others = [process(10 + local, 10, f"{node} LOCAL_RANK={local}") for local in (1, 2)]
    assert ranks_of(process(10, 1, "NODE_RANK=1"), *others) == {10: 3, 11: 4, 12: 5}


def test_a_ranks_helpers_are_left_out_even_with_a_process_group_of_their_own():
    own = "RANK=2 WORLD_SIZE=4 LOCAL_RANK=0"
    compiler = process(12, 10, own, "python /env/torch/_inductor/compile_worker/__main__.py", trains=False)
    tracker = process(13, 1, own, "python -m wandb service", trains=False)
    assert ranks_of(process(10, 1, own), process(11, 10, own), compiler, tracker) == {10: 2}


def test_a_wrapper_is_not_the_rank_and_nor_is_a_monitor_in_another_step():
    task = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2"
    wrapper, monitor = (process(pid, 1, task, "python tool.py", trains=False) for pid in (10, 20))
    assert ranks_of(wrapper, process(11, 10, task), monitor) == {11: 1}
