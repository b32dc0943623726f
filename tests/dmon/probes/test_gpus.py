"""The NVIDIA probe and its users, at the driver's edge: pynvml's own functions and errors."""

import dataclasses
import json
import os
import re
import socket
from types import SimpleNamespace

import pynvml
import pytest

from dmon.actions.record import GpuRecorder
from dmon.errors import InputError
from dmon.live.local_gpus import READ_EVERY_S, LocalGpus
from dmon.probes import amd, nvidia
from dmon.probes.gpus import read_gpu, read_gpus
from dmon.probes.reading import GpuReading
from parsers.events import Gpu
from tests.logs import observe, report, snapshot, write_run
from tui.commands.status import status_lines

ANSWERS = {
    "UUID": lambda gpu: f"GPU-{gpu}f",
    "Index": lambda gpu: gpu,
    "Name": lambda gpu: "H100",
    "MemoryInfo": lambda gpu: SimpleNamespace(used=10 + gpu, total=80),
    "UtilizationRates": lambda gpu: SimpleNamespace(gpu=97),
    "Temperature": lambda gpu, sensor: 61,
    "PowerUsage": lambda gpu: 350_000,
    "TotalEccErrors": lambda gpu, kind, counter: 0,
    "CurrentClocksThrottleReasons": lambda gpu: 0x1 | 0x4 | 0x20 | 0x40,
}
WHOLE = GpuReading(1, "GPU-1f", "H100", 11, 80, 97, 61, 350.0, 0, ("power_cap", "thermal"))


def failing(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch, tmp_path):
    monkeypatch.setattr(amd, "DRM", tmp_path / "drm")
    monkeypatch.setattr(pynvml, "nvmlInit", failing(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    nvidia._driver_loaded.cache_clear()
    yield
    nvidia._driver_loaded.cache_clear()


@pytest.fixture
def nvml(monkeypatch):
    def by_uuid(uuid):
        return (
            {"GPU-0f": 0, "GPU-1f": 1}[uuid]
            if uuid in ("GPU-0f", "GPU-1f")
            else failing(pynvml.NVML_ERROR_NOT_FOUND)()
        )

    def answer(name, call):
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", call)

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    for name, call in {**ANSWERS, "Count": lambda: 2, "HandleByIndex": int, "HandleByUUID": by_uuid}.items():
        answer(name, call)
    answer("DeviceHandleFromMigDeviceHandle", failing(pynvml.NVML_ERROR_INVALID_ARGUMENT))
    answer("MigMode", failing(pynvml.NVML_ERROR_NOT_SUPPORTED))
    return answer


def test_without_a_driver_there_are_no_gpus_and_nothing_to_record(tmp_path):
    assert (read_gpus(), read_gpu("1f")) == ([], None)
    with pytest.raises(InputError, match="no NVIDIA or AMD GPU"):
        GpuRecorder(tmp_path)


def test_a_gpu_is_found_by_torchs_spelling_of_its_uuid(nvml):
    assert read_gpu("1f") == read_gpus()[1] == WHOLE
    assert read_gpu("2f") is None


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION])
def test_an_unsupported_reading_blanks_only_itself(nvml, code):
    nvml("MemoryInfo", failing(code))
    assert vars(read_gpus()[1]) == {**vars(WHOLE), "used_bytes": None, "total_bytes": None}


def test_a_lost_gpu_blanks_only_its_row(nvml):
    nvml("HandleByIndex", lambda index: index or failing(pynvml.NVML_ERROR_GPU_IS_LOST)())
    assert read_gpus() == [GpuReading(0), WHOLE]


@pytest.fixture
def mig(nvml):
    """GPU 1 has two MIG instances, whose handles are 10 and 12. As in NVML, only they know their memory."""

    def of_gpu(call):
        return lambda handle, *more: call(handle, *more) if handle < 10 else unsupported()

    def by_uuid(uuid):
        handles = {"GPU-0f": 0, "GPU-1f": 1, "MIG-10f": 10, "MIG-12f": 12}
        return handles[uuid] if uuid in handles else failing(pynvml.NVML_ERROR_NOT_FOUND)()

    unsupported = failing(pynvml.NVML_ERROR_NOT_SUPPORTED)
    for name in ("Index", "Temperature", "PowerUsage", "TotalEccErrors", "CurrentClocksThrottleReasons"):
        nvml(name, of_gpu(ANSWERS[name]))
    nvml("UtilizationRates", lambda gpu: unsupported() if gpu else SimpleNamespace(gpu=97))
    nvml("UUID", lambda handle: f"{'GPU' if handle < 10 else 'MIG'}-{handle}f")
    nvml("HandleByUUID", by_uuid)
    nvml("MigMode", lambda gpu: [gpu, gpu])
    nvml("MaxMigDeviceCount", lambda gpu: 7)
    nvml("MigDeviceHandleByIndex", lambda gpu, slot: 10 + slot if slot in (0, 2) else unsupported())
    nvml("DeviceHandleFromMigDeviceHandle", lambda instance: 1)
    nvml("ComputeRunningProcesses", lambda instance: [])
    return nvml


def instance(handle):
    own = {"uuid": f"MIG-{handle}f", "used_bytes": 10 + handle, "util_pct": None}
    return dataclasses.replace(WHOLE, **own, partition="MIG")


def test_a_mig_instance_has_its_own_memory_and_its_gpus_sensors(mig):
    assert [gpu.uuid for gpu in read_gpus()] == ["GPU-0f", "MIG-10f", "MIG-12f"]
    assert read_gpus()[1:] == [read_gpu("GPU-10f"), read_gpu("12f")] == [instance(10), instance(12)]


def test_a_mig_instance_is_found_where_cuda_gives_the_uuid_of_its_gpu(mig, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-12f")
    assert read_gpu("1f") == instance(12)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    unknown = read_gpu("1f")
    assert (unknown.used_bytes, unknown.total_bytes, unknown.temp_c) == (None, None, 61)
    mig("ComputeRunningProcesses", lambda handle: [SimpleNamespace(pid=os.getpid() + handle - 10)])
    assert read_gpu("1f") == instance(10)


def test_recorded_mig_instances_reach_their_ranks_in_a_log_of_the_first_release(mig, tmp_path):
    """That release wrote `GPU-` before an instance's UUID, and no `gpu` record for it."""
    host = socket.gethostname()
    write_run(tmp_path, 2, 3, host=host, gpu_uuid=lambda rank: ["GPU-12f", "GPU-10f"][rank])
    GpuRecorder(tmp_path).record()
    ranks = report(observe(tmp_path))["ranks"]
    assert [(rank["vram_bytes"], rank["vram_source"]) for rank in ranks] == [(22, "driver"), (20, "driver")]
    assert [(rank["gpu"]["index"], rank["gpu"]["partition"]) for rank in ranks] == [(1, "MIG")] * 2
    run = snapshot(tmp_path)
    assert [gpu.uuid for gpu in run.other_gpus] == ["GPU-0f"]
    assert re.search(r"whole GPU's temp.*\n.* 1 MIG .* 61°C", "\n".join(status_lines(run)))


def test_a_recording_gives_a_plain_log_its_gpus(nvml, tmp_path):
    (tmp_path / "job.out").write_text("step 1 loss 2.0\nstep 2 loss 1.0\n")
    recorder = GpuRecorder(tmp_path)
    recorder.path.write_text('{"event":"gpu","ti')
    recorder.record()
    assert [json.loads(line)["event"] for line in recorder.path.read_text().splitlines()[1:]] == [
        "gpu",
        "gpu",
        "host",
    ]
    run = snapshot(tmp_path)
    assert (run.step, [(gpu.host, gpu.used_bytes) for gpu in run.other_gpus]) == (
        2,
        [(recorder.host, 10), (recorder.host, 11)],
    )
    with pytest.raises(InputError, match="already being recorded"):
        GpuRecorder(tmp_path)


def test_this_hosts_gpus_show_only_beside_a_live_plain_log(nvml, tmp_path):
    (tmp_path / "job.out").write_text("step 1 loss 2.0\nstep 2 loss 1.0\n")
    write_run(tmp_path / "wrapped", end=None)
    host = LocalGpus()
    host._read -= READ_EVERY_S
    assert all(
        gpu.host.startswith("this host") for gpu in host.add_to(snapshot(tmp_path / "job.out")).other_gpus
    )
    assert len(host.add_to(snapshot(tmp_path / "job.out")).other_gpus) == 2
    assert host.add_to(snapshot(tmp_path / "job.out", later_s=9000)).other_gpus == ()
    assert host.add_to(snapshot(tmp_path / "wrapped")).other_gpus == ()


def test_a_probes_reading_has_the_fields_of_the_logs_gpu_record():
    """The harness cannot import the parsers' record, so the two are declared apart and must agree."""
    added_by_the_log = {"time", "line", "host"}
    assert [field.name for field in dataclasses.fields(GpuReading)] == [
        name for name in Gpu.__struct_fields__ if name not in added_by_the_log
    ]
