"""What the harness relies on in NCCL. On real GPUs, these tests check the simulator's reading of it.

The assertions are in the scripts, which run without the harness.
"""

import signal
import textwrap

import pytest

pytestmark = pytest.mark.slow

START = """
import torch.distributed as dist
from datetime import timedelta
torch.cuda.set_device(RANK % torch.cuda.device_count())

def numbers(*values):
    return torch.tensor(values, dtype=torch.float32, device="cuda")
"""


@pytest.fixture
def run(train):
    return lambda source, **options: train(START + textwrap.dedent(source), plain=True, **options)


def test_a_collective_returns_at_once_through_a_plain_process_group(run):
    run("""
    dist.init_process_group("cpu:gloo,cuda:nccl")
    assert type(dist.group.WORLD) is dist.ProcessGroup
    returned, allreduce = [], dist.ProcessGroup.allreduce
    dist.ProcessGroup.allreduce = lambda *args: returned.append(allreduce(*args)) or returned[-1]
    x, on_cpu = numbers(1), torch.ones(1)
    dist.all_reduce(x)
    kernel(RANK)
    work = dist.all_reduce(x, async_op=True)
    work.wait()
    assert returned == [None, work] and not work.is_completed()
    dist.all_reduce(on_cpu)
    assert (x.item(), on_cpu.item()) == (4, 2) and work.is_completed()
    kernel(RANK / 2)
    dist.barrier(device_ids=[RANK])
    assert torch.cuda.current_stream().query() and contexts() == [RANK]
    dist.destroy_process_group()
    """)


def test_each_operation_moves_the_right_numbers(run):
    run("""
    dist.init_process_group("nccl")
    assert "No backend type associated with device type cpu" in error_of(dist.all_reduce, torch.ones(1))
    own, other = lambda: numbers(1, 2) + 10 * RANK, 1 - RANK
    for op, expected in {"AVG": [6, 7], "MAX": [11, 12], "MIN": [1, 2], "PRODUCT": [11, 24]}.items():
        dist.all_reduce(x := own(), getattr(dist.ReduceOp, op))
        assert x.tolist() == expected
    dist.all_reduce(x := own(), dist._make_nccl_premul_sum(0.5))
    assert x.tolist() == [6, 7]
    dist.reduce(x := own(), 1)
    assert x.tolist() == [[1, 2], [12, 14]][RANK]
    dist.broadcast(x := own(), 1)
    assert x.tolist() == [11, 12]
    dist.all_gather_into_tensor(x := numbers(0, 0, 0, 0), own())
    assert x.tolist() == [1, 2, 11, 12]
    dist.reduce_scatter_tensor(x := numbers(0), own())
    assert x.item() == [12, 14][RANK]
    dist.all_to_all_single(x := numbers(0, 0), own())
    assert x.tolist() == [[1, 11], [2, 12]][RANK]
    dist.all_gather_object(names := [None, None], "a" * (RANK + 1))
    assert names == ["a", "aa"]
    dist.gather_object(RANK, names if RANK == 0 else None)
    dist.scatter(x := numbers(0), list(own().split(1)) if RANK == 0 else None)
    assert (x.item(), names) == [(1, [0, 1]), (2, ["a", "aa"])][RANK]
    (dist.recv if RANK else dist.send)(x := own(), other)
    assert x.tolist() == [1, 2]
    large, received = own().repeat(2**19), torch.zeros(2**20, device="cuda")
    both = [dist.P2POp(dist.isend, large, other), dist.P2POp(dist.irecv, received, other)]
    for work in dist.batch_isend_irecv(both):
        work.wait()
    assert received[-2:].tolist() == [[11, 12], [1, 2]][RANK]
    dist.destroy_process_group()
    """)


@pytest.mark.parametrize("bound", ["None", "torch.device('cuda', RANK)"])
def test_subgroups_meshes_and_groups_that_are_built_directly_work(run, bound):
    run(f"""
    from torch.distributed import _functional_collectives as functional
    dist.init_process_group("nccl", device_id={bound})
    alone, both = dist.new_group([1]), dist.new_group([0, 1])
    if RANK == 1:
        dist.all_reduce(x := numbers(7), group=alone)
        assert x.item() == 7
    mesh = dist.init_device_mesh("cuda", (1, 2), mesh_dim_names=("replicate", "shard"))
    assert functional.all_reduce(numbers(RANK + 1), "sum", mesh["shard"]).tolist() == [3]
    assert functional.all_gather_tensor(numbers(RANK), 0, both).tolist() == [0, 1]
    store = dist.PrefixStore("own", dist.distributed_c10d._get_default_store())
    direct = dist.ProcessGroupNCCL(store, RANK, 2, dist.ProcessGroupNCCL.Options())
    direct.allreduce([x := numbers(1)]).wait()
    direct.broadcast([y := numbers(RANK + 5)]).wait()
    direct.shutdown()
    assert (x.item(), y.item()) == (2, 5)
    dist.destroy_process_group()
    """)


def test_reductions_and_refusals_are_those_of_nccl(run):
    run("""
    dist.init_process_group("nccl")
    dist.all_reduce(half := numbers(60000).half(), dist.ReduceOp.AVG)
    dist.all_reduce(whole := numbers(-RANK, 3 * RANK).long(), dist.ReduceOp.AVG)
    assert (half.item(), whole.tolist()) == (60000, [0, 1])
    x = numbers(1, 2, 3, 4)
    assert "with boolean inputs" in error_of(dist.all_reduce, x.bool(), dist.ReduceOp.AVG)
    assert "not supported for NCCL" in error_of(dist.broadcast, x.short(), 0)
    assert "must be contiguous" in error_of(dist.all_reduce, x.view(2, 2).t())
    assert "same type" in error_of(dist.reduce_scatter_tensor, numbers(0, 0).half(), x)
    dist.destroy_process_group()
    """)


def test_with_a_device_id_a_send_queues_behind_the_collectives(run):
    run("""
    dist.init_process_group("nccl", device_id=torch.device("cuda", RANK))
    transfer = lambda: (dist.irecv if RANK else dist.isend)(numbers(1), 1 - RANK)
    transfer().wait()
    dist.all_reduce(x := numbers(1))
    with torch.cuda.stream(torch.cuda.Stream()):
        kernel(0.5)
        collective = dist.all_reduce(x, async_op=True)
    transfer().wait()
    torch.cuda.current_stream().synchronize()
    assert collective.is_completed()
    dist.destroy_process_group()
    """)


def test_a_wait_that_times_out_aborts_the_communicator(run):
    run("""
    dist.init_process_group("nccl")
    on_cpu = dist.new_group(backend="gloo")
    dist.all_reduce(x := numbers(1))
    if RANK == 0:
        assert "timeout" in error_of(dist.all_reduce(x, async_op=True).wait, timedelta(seconds=0.2))
        torch.cuda.synchronize()
        assert "communicator was aborted" in error_of(dist.all_reduce, x)
    dist.barrier(on_cpu)
    """)


@pytest.mark.parametrize("close", ["shutdown", "abort"])
def test_a_graph_replays_its_collectives_and_keeps_their_group_from_closing(run, close):
    run(f"""
    dist.init_process_group("nccl")
    dist.all_reduce(x := numbers(1))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        dist.all_reduce(x)
        dist.all_reduce(x, async_op=True).wait()
    graph.replay()
    graph.replay()
    assert x.item() == 32
    closing = threading.Thread(target=dist.group.WORLD.{close})
    closing.start()
    closing.join(0.3)
    assert closing.is_alive()
    graph.reset()
    closing.join()
    """)


@pytest.mark.parametrize(
    ("wrap", "backend", "count"), [("fsdp", "nccl", 2), ("ddp", "nccl", 2), ("ddp", "gloo", 1)]
)
def test_ddp_and_fsdp2_train_the_weights_of_one_process_on_the_cpu(run, wrap, backend, count):
    source = f"""
    from torch.distributed.fsdp import fully_shard
    dist.init_process_group("{backend}")
    expected, model = mlp(), mlp().cuda()
    fit(expected, [(X, Y)], epochs=4)
    if "{wrap}" == "fsdp":
        for module in (model[0], model[2], model):
            fully_shard(module)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    x, y = X[RANK::2].cuda(), Y[RANK::2].cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(4):
        kernel(0.05 * (RANK + 1))
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    weights = [(p.full_tensor() if hasattr(p, "full_tensor") else p).cpu() for p in model.parameters()]
    torch.testing.assert_close(weights, list(expected.parameters()))
    assert len(contexts()) == 1
    dist.destroy_process_group()
    """
    run(source, gpus=count)


def test_two_ranks_cannot_share_a_gpu(run):
    source = """
    dist.init_process_group("nccl")
    said = error_of(dist.all_reduce, numbers(1))
    assert f"Duplicate GPU detected : rank {RANK} and rank {1 - RANK}" in said
    """
    run(source, gpus=1)


def test_the_watchdog_ends_a_rank_that_waits_too_long_and_tells_the_others_through_the_store(run):
    source = """
    dist.init_process_group("nccl")
    dist.all_reduce(x := numbers(1))
    x.item()
    if RANK == 0:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5))
        dist.all_reduce(x)
        x.item()
    time.sleep(100)
    """
    job = run(
        source,
        check=False,
        env={"TORCH_NCCL_COORD_CHECK_MILSEC": 50, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 400},
    )
    assert job.code == -signal.SIGABRT
    assert "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2, OpType=ALLREDUCE" in job.out(0)
    assert "timeout from this local rank" in job.out(0) and "from another rank" not in job.out(0)
    assert "Observed flight recorder dump signal from another rank" in job.out(1)
