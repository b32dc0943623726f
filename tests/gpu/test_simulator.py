"""What the harness relies on in CUDA. On a real GPU, these tests check the simulator's reading of it.

The assertions are in the scripts, which run without the harness.
"""

from functools import partial

import pytest
import torch

pytestmark = pytest.mark.slow


@pytest.fixture
def run(train):
    return partial(train, ranks=1, plain=True)


def test_the_host_runs_ahead_and_events_time_the_device(run):
    run("""
    start, end = (torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2))
    for seconds in (1.0, 0.5):
        start.record()
        kernel(seconds)
        end.record()
        assert not end.query() and not torch.cuda.current_stream().query()
        assert "must be completed" in error_of(start.elapsed_time, end)
        turns = []
        waiter = threading.Thread(target=end.synchronize)
        waiter.start()
        while waiter.is_alive():
            turns.append(time.sleep(0.01))
        assert len(turns) > 2, "synchronize kept the GIL"
        assert abs(start.elapsed_time(end) / 1000 / seconds - 1) < 0.2
    assert type(end).__module__ == type(torch.cuda.Stream()).__module__ == "torch.cuda.streams"
    """)


def test_streams_run_side_by_side_until_one_waits_for_another(run):
    run("""
    side, x = torch.cuda.Stream(), torch.zeros(1, device="cuda")
    x.add(1).item()
    with torch.cuda.stream(side):
        kernel(1)
        x.add_(1)
    assert x.item() == 0
    torch.cuda.current_stream().wait_stream(side)
    assert x.item() == 1
    """)


def test_a_copy_into_pinned_memory_arrives_in_stream_order(run):
    run("""
    slots, x = torch.zeros(4, pin_memory=True), torch.ones(2, device="cuda")
    source = torch.zeros(2).pin_memory()
    (x * 2).add_(1).to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    kernel(1)
    slots[1:3].copy_(x * 2, non_blocking=True)
    moved, on_gpu = x.to("cpu", non_blocking=True), source.cuda(non_blocking=True)
    source += 5
    x.add_(1)
    assert slots.tolist() == [0, 0, 0, 0] and slots[1:].is_pinned() and moved.is_pinned()
    # A copy into pageable memory waits, whatever it is asked.
    assert torch.zeros(2).copy_(x, non_blocking=True).tolist() == [2, 2]
    assert (slots.tolist(), moved.tolist(), on_gpu.tolist()) == ([0, 2, 2, 0], [1, 1], [5, 5])
    for workers in (0, 1):
        assert all(x.is_pinned() for x, _ in DataLoader(DATA, 24, pin_memory=True, num_workers=workers))
    """)


def test_results_do_not_depend_on_how_far_the_host_is_ahead(run):
    run("""
    def trained(seconds):
        model, x, y = mlp(nn.BatchNorm1d(8), nn.Dropout()).cuda(), X.cuda(), Y.cuda()
        optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler()
        host_state = torch.get_rng_state()
        for _ in range(3):
            kernel(seconds)
            with torch.autocast("cuda"):
                out = model(x + torch.randn_like(x))
                loss = F.mse_loss(out, y) + F.cross_entropy(out, y.argmax(1))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert torch.equal(host_state, torch.get_rng_state())
        kernel(seconds)
        return model.state_dict(), out[out > 0], torch.multinomial(out.float().exp(), 1)

    torch.testing.assert_close(trained(0), trained(0.1))
    """)


def test_a_cuda_tensor_can_be_saved_loaded_and_copied(run):
    run("""
    import copy
    kernel(0.2)
    x = torch.arange(4, device="cuda") * 2
    twin = copy.deepcopy(x)
    torch.save(x, "x.pt")
    for other in (twin, torch.load("x.pt")):
        assert other.device == x.device and other.tolist() == [0, 2, 4, 6]
    """)


def test_the_sync_debug_mode_raises_at_the_call_that_waits(run):
    run("""
    x = torch.ones(2, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    for call in (x.sum().item, x.cpu, x.nonzero, X.cuda, torch.cuda.current_stream().synchronize):
        assert "called a synchronizing CUDA operation" in error_of(call)
    x.to("cpu", non_blocking=True)
    torch.cuda.current_stream().record_event().synchronize()
    """)


def test_a_graph_holds_the_work_of_its_own_stream_and_of_those_that_join_it(run):
    run("""
    x, y, z = (torch.zeros(1, device="cuda").add_(0) for _ in range(3))
    graph, joined, apart = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        x.add_(1)
        joined.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(joined):
            assert torch.cuda.is_current_stream_capturing()
            y.add_(x)
        with torch.cuda.stream(apart):
            assert not torch.cuda.is_current_stream_capturing()
            z.add_(1)
        torch.cuda.current_stream().wait_stream(joined)
    graph.replay()
    graph.replay()
    torch.cuda.synchronize()
    assert (x.item(), y.item(), z.item()) == (2, 3, 1)
    """)


@pytest.mark.parametrize("call", ["event.query", "event.synchronize", "stream.query"])
def test_a_question_from_another_thread_breaks_a_global_capture(run, call):
    run(f"""
    x, stream = torch.zeros(1, device="cuda"), torch.cuda.Stream()
    event = stream.record_event()

    def capture(mode):
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode=mode):
            x.add_(1)
            in_thread(lambda: error_of({call}))

    capture("thread_local")
    assert "previous error during capture" in error_of(capture, "global")
    """)


def test_a_thread_makes_a_context_on_its_own_current_device(run):
    source = """
    assert torch.cuda.is_available() and torch.cuda.current_device() == 0 and contexts() == []
    torch.cuda.set_device(1)
    x = torch.ones(2, device="cuda", requires_grad=True)
    x.sum().backward()
    event = torch.cuda.current_stream().record_event()
    in_thread(lambda: (torch.cuda.set_device(1), event.query()))
    assert in_thread(torch.cuda.current_device) == 0 and contexts() == [1]
    in_thread(event.query)
    assert contexts() == [0, 1]
    """
    run(source, gpus=2)


@pytest.mark.skipif(torch.version.hip is not None, reason="an AMD GPU has no NVML")
def test_the_visible_devices_are_read_once_and_counted_without_the_driver(run):
    source = """
    import pynvml
    pynvml.nvmlInit()
    first, second = (pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(2))
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,9,1"
    assert torch.cuda.device_count() == 1
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(pynvml.nvmlDeviceGetUUID(h)[:12] for h in (second, first))
    assert torch.cuda.is_available()
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    found = torch.cuda.get_device_properties(0)
    assert torch.cuda.device_count() == 2 and f"GPU-{found.uuid}" == pynvml.nvmlDeviceGetUUID(second)
    assert found.pci_bus_id == pynvml.nvmlDeviceGetPciInfo(second).bus
    assert "invalid device ordinal" in error_of(torch.cuda.set_device, 2)
    """
    run(source, gpus=2)


def test_hip_counts_within_the_gpus_that_rocr_shows(run):
    source = """
    import pynvml
    found = torch.cuda.get_device_properties(0)
    assert torch.version.hip and not torch.version.cuda and "DriverNotLoaded" in error_of(pynvml.nvmlInit)
    assert (torch.cuda.device_count(), found.pci_bus_id, found.uuid.bytes) == (1, 0x20, b"%016x" % 2)
    """
    run(
        source,
        gpus=3,
        env={"SIM_AMD": 1, "ROCR_VISIBLE_DEVICES": f"2,GPU-{2:016x}", "HIP_VISIBLE_DEVICES": 1},
    )


def test_memory_runs_out_and_costs_the_host_nothing(run):
    run("""
    import psutil
    free, total = torch.cuda.mem_get_info()
    before = psutil.Process().memory_info().rss
    held = torch.empty(free // 4 * 3, dtype=torch.uint8, device="cuda")
    assert psutil.Process().memory_info().rss - before < 2**28
    assert torch.cuda.mem_get_info()[0] <= free - len(held) < total
    said = error_of(torch.empty_like, held)
    assert said.startswith("OutOfMemoryError") and "out of memory. Tried to allocate" in said
    del held
    assert torch.cuda.memory_allocated() == 0 and torch.cuda.memory_reserved() > free // 2
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0 and "CUDA OOMs: 1 " in torch.cuda.memory_summary()
    torch.cuda.set_per_process_memory_fraction(0.25)
    assert " allowed; " in error_of(lambda: torch.empty(total // 3, dtype=torch.uint8, device="cuda"))
    """)


def test_a_segment_that_is_partly_in_use_is_not_released_and_observers_hear_of_the_error(run):
    run("""
    MIB, heard = 2**20, []
    def take(size): return torch.empty(size, dtype=torch.uint8, device="cuda")
    def observe(device, size, allowed, free):
        stats = torch.cuda.memory_stats()  # It would hang if the allocator's lock were held.
        heard.append((size, stats["reserved_bytes.all.current"], stats["inactive_split_bytes.all.current"]))
    take(100 * MIB), take(300 * MIB)
    kept = take(20 * MIB)
    torch._C._cuda_attach_out_of_memory_observer(observe)
    assert torch.cuda.memory_reserved() == 400 * MIB and "out of memory" in error_of(take, 2**40)
    assert heard == [(2**40, 100 * MIB, 80 * MIB)]
    del kept
    whole = take(100 * MIB)
    assert torch.cuda.memory_reserved() == 100 * MIB
    """)


def test_dynamo_compiles_an_optimizer_step_and_resets(run):
    run("""
    weight = nn.Parameter(torch.ones(1, device="cuda"))
    weight.grad = torch.ones_like(weight)
    torch.compile(torch.optim.Adam([weight], lr=0.5).step, backend="eager")()
    torch._dynamo.reset()
    assert abs(weight.item() - 0.5) < 1e-4
    """)


def test_nvml_shows_what_other_processes_do_and_a_slow_gpu_takes_longer(train):
    source = """
    import pynvml
    import torch.distributed as dist
    dist.init_process_group("gloo")
    torch.cuda.set_device(RANK)
    held = torch.empty((RANK + 1) * 2**32, dtype=torch.uint8, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    kernel(0.2)
    end.record()
    end.synchronize()
    kernel(60 * RANK)
    dist.barrier()
    pynvml.nvmlInit()
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(2)]
    while [round(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100) for handle in handles] != [0, 1]:
        time.sleep(0.05)
    assert [pynvml.nvmlDeviceGetMemoryInfo(handle).used // 2**30 for handle in handles] == [4, 8]
    assert [pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle) for handle in handles] == [0, 4]
    report(ms=start.elapsed_time(end))
    dist.barrier()
    """
    run = train(source, plain=True, env={"SIM_SLOWDOWN": "1,3", "SIM_THROTTLE": "0,4"})
    assert [result["ms"] for result in run.results()] == pytest.approx([200, 600], rel=0.3)
