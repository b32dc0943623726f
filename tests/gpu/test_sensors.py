"""Each rank gets the readings of its own GPU, however the GPUs are ordered, named or partitioned."""

import re
import subprocess
import sys

import pytest

from tests.harness.jobs import environment
from tests.logs import GIB, observe, report, snapshot
from tui.commands.status import status_lines

pytestmark = pytest.mark.slow

# Rank r holds r + 1 GiB, trains for three steps, and stays until the test has its readings.
SCRIPT = """
    import os, pathlib, time
    import dmon.probes.amd
    dmon.probes.amd.DRM = pathlib.Path(os.environ.get("TEST_DRM", dmon.probes.amd.DRM))
    rank = int(os.environ["RANK"])
    held = torch.empty((rank + 1) << 30, dtype=torch.uint8, device="cuda")
    model = torch.nn.Linear(4, 1).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(torch.randn(2, 4).cuda()).square().mean().backward()
        optimizer.step()
    while not os.path.exists("done"):
        time.sleep(0.05)
"""


def sensed(train, env, gpus=2, while_running=lambda run: None):
    """The finished job of two ranks."""
    with train.started(SCRIPT, gpus=gpus, env=env) as run:
        run.until(lambda: all(run.records(rank, "gpu") and 3 in run.column("step", rank) for rank in (0, 1)))
        while_running(run)
        (run.folder / "done").touch()
        assert run.wait().code == 0, run.output
    return run


def ranks_of(run):
    return report(observe(run.run_dir))["ranks"]


def assert_each_has_its_own_memory(ranks):
    assert [rank["vram_bytes"] // GIB for rank in ranks] == [1, 2]
    # The driver also counts the context and NCCL's buffers, which are about the same on each GPU.
    first, second = (rank["gpu"]["used_bytes"] / GIB for rank in ranks)
    assert first >= 1
    assert second - first == pytest.approx(1, abs=0.4)


def uuid_of(kind, number):
    return f"{kind}-{number:08x}-0000-0000-0000-000000000000"


def test_reordered_gpus_reach_their_ranks(train, gpus):
    names = gpus.env(2).get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    run = sensed(train, {"CUDA_VISIBLE_DEVICES": ",".join(reversed(names))})
    ranks = ranks_of(run)
    assert_each_has_its_own_memory(ranks)
    assert [rank["gpu"]["uuid"] for rank in ranks] == [run.info(rank)["gpu_uuid"] for rank in (0, 1)]
    assert ranks[0]["gpu"]["uuid"] != ranks[1]["gpu"]["uuid"]
    assert all(rank["gpu"]["total_bytes"] > rank["gpu"]["used_bytes"] for rank in ranks)


def test_gpus_named_by_uuid_reach_their_ranks_from_their_own_logs_and_from_a_recorders(train, gpus):
    settings = {"SIM_MEMORY_GIB": "24,40,80", "SIM_THROTTLE": "0,0,32"}

    def record(run):
        source = (
            "import sys, pathlib, dmon.actions.record as r; r.GpuRecorder(pathlib.Path(sys.argv[1])).record()"
        )
        env = environment(**gpus.env(3, **settings))
        subprocess.run([sys.executable, "-c", source, run.run_dir], env=env, check=True)

    visible = f"{uuid_of('GPU', 3)},{uuid_of('GPU', 1)}"
    run = sensed(train, {"CUDA_VISIBLE_DEVICES": visible, **settings}, 3, record)
    for _ in ("with the ranks' own readings", "without them"):
        ranks = ranks_of(run)
        assert_each_has_its_own_memory(ranks)
        found = [
            (gpu["index"], gpu["total_bytes"] / GIB, gpu["throttle"]) for gpu in (r["gpu"] for r in ranks)
        ]
        assert found == [(2, 80, ["thermal"]), (0, 24, [])]
        assert [gpu.index for gpu in snapshot(run.run_dir).other_gpus] == [1]
        for log in run.run_dir.glob("rank*.jsonl"):
            log.write_text(re.sub(r'.*"event":"gpu".*\n', "", log.read_text()))


def test_mig_instances_reach_their_ranks(train):
    uuids = [uuid_of("MIG", 102), uuid_of("MIG", 101)]
    run = sensed(train, {"SIM_MIG": 1, "CUDA_VISIBLE_DEVICES": ",".join(uuids)})
    ranks = ranks_of(run)
    assert_each_has_its_own_memory(ranks)
    found = [[rank["gpu"][name] for name in ("index", "uuid", "partition", "util_pct")] for rank in ranks]
    assert found == [[1, uuids[0], "MIG", None], [0, uuids[1], "MIG", None]]
    assert "whole GPU's temp" in "\n".join(status_lines(snapshot(run.run_dir)))


def amd_sysfs(folder, unique_id, **more):
    """Three GPUs at the simulator's addresses, whose cards are numbered the other way round."""
    for gpu in range(3):
        device = folder / f"0000:{0x10 * (gpu + 1):02x}:00.0"
        files = {"vendor": "0x1002", "unique_id": unique_id(gpu), "gpu_busy_percent": 10 * (gpu + 1), **more}
        files |= {"hwmon/hwmon0/power1_average": (gpu + 1) * 10**8, "mem_info_vram_total": 192 * GIB}
        for name, value in files.items():
            (device / name).parent.mkdir(parents=True, exist_ok=True)
            (device / name).write_text(f"{value}\n")
        (folder / f"drm/card{3 - gpu}").mkdir(parents=True)
        (folder / f"drm/card{3 - gpu}/device").symlink_to(device)
    return folder / "drm"


@pytest.mark.parametrize(
    ("visible", "unique_id"),
    [(f"GPU-{3:016x},GPU-{1:016x}", lambda gpu: f"{gpu + 1:x}"), ("2,0", lambda gpu: f"abc{gpu}")],
    ids=["by UUID", "with other UUIDs in sysfs than in HIP"],
)
def test_amd_gpus_reach_their_ranks(train, tmp_path, visible, unique_id):
    env = {"SIM_AMD": 1, "ROCR_VISIBLE_DEVICES": visible, "TEST_DRM": amd_sysfs(tmp_path, unique_id)}
    ranks = ranks_of(sensed(train, env, 3))
    assert [(rank["gpu"]["index"], rank["gpu"]["util_pct"]) for rank in ranks] == [(2, 30), (0, 10)]


def test_an_amd_partition_shows_torchs_memory_against_its_own_size(train, tmp_path):
    drm = amd_sysfs(tmp_path, str, current_compute_partition="CPX", mem_info_vram_used=150 * GIB)
    run = sensed(train, {"SIM_AMD": 1, "SIM_MEMORY_GIB": 24, "TEST_DRM": drm})
    text = "\n".join(status_lines(snapshot(run.run_dir)))
    assert re.search(r"VRAM \(torch\) +whole GPU's power", text)
    assert re.findall(r"(\d) CPX .* (\S+) GiB +(\d+) W", text) == [
        ("0", "1.0/24.0", "100"),
        ("1", "2.0/24.0", "200"),
    ]
