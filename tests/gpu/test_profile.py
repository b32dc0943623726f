"""On a GPU a step's phases are the device's, and the host's lines say whether the GPU is at work."""

import pytest

from tests.gpu.loops import BEFORE_CAPTURE
from tests.gpu.loops import LOOP as DISTRIBUTED_LOOP
from tests.harness.planted import LOOP, truth
from tests.logs import profile_of, snapshot

pytestmark = pytest.mark.slow

ON_GPU = {"DEVICE": "cuda", "KERNEL_S": 0.1, "STEPS": 50}


def test_a_slow_layer_is_forward_although_the_host_waits_at_item(train):
    run = train(LOOP, ranks=1, env=ON_GPU)
    profile = profile_of(run.run_dir)
    assert profile.phases["forward"] * profile.step_s == pytest.approx(0.1, rel=0.25)
    assert truth(run)["other"] > 0.5 > profile.phases["other"]
    assert (profile.lines[0].text, profile.lines[0].wait) == ("value = loss.item()", "gpu")
    assert profile.gpu_idle < 0.25 and snapshot(run.run_dir).hotspot is None
    assert profile.step_s == pytest.approx(sum(run.column("step_s")[1:]) / 49, rel=0.01)


def test_python_after_a_synchronisation_leaves_the_gpu_idle(train):
    run = train(LOOP, ranks=1, env=ON_GPU | {"COST": "stray", "KERNEL_S": 0.01, "STEPS": 150})
    profile, stray = profile_of(run.run_dir), truth(run)["stray"]
    assert (profile.lines[0].function, profile.lines[0].wait) == ("log_norms", None)
    assert profile.phases["other"] == pytest.approx(stray, abs=0.1)
    assert profile.gpu_idle == pytest.approx(stray, abs=0.2)


def test_loading_that_is_hidden_behind_kernels_costs_nothing(train):
    loop = LOOP.replace("value = loss.item()", "").replace(
        "x = next(batches)", "x = next(batches).pin_memory()"
    )
    run = train(loop + "loss.item()", ranks=1, env=ON_GPU | {"COST": "loader"})
    profile = profile_of(run.run_dir)
    assert profile.phases["data"] < 0.05
    assert {line.wait for line in profile.lines if line.function == "decode_jpeg"} == {"overlaps_gpu"}


@pytest.mark.parametrize("mode", ["harness", "ddp", "fsdp2"])
def test_a_slow_gpu_differs_in_its_phase_and_no_line_is_blamed(train, mode):
    settings = {"MODE": mode, "WORK_S": 0.05, "LAG_S": 0.15, "STEPS": 25}
    run = train(f"import gc; gc.disable(){DISTRIBUTED_LOOP}", env=settings)
    found = profile_of(run.run_dir).difference
    assert (found.rank, found.phase[0], found.line) == (1, "forward", None)
    assert profile_of(run.run_dir, rank=0).phases["sync"] > 0.3


def test_steps_in_a_cuda_graph_are_not_split(train):
    source = f"""{BEFORE_CAPTURE}
with torch.cuda.graph(graph):
    step()
    time.sleep(0.3)
for _ in range(20):
    graph.replay()
"""
    profile = profile_of(train(source, ranks=1).run_dir)
    assert profile.phases is None and "CUDA graph" in profile.notes[0]
