"""The probes at the drivers' edge: pynvml's own functions and errors, and a sysfs tree on disk."""

import dataclasses
import json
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
from tests.logs import snapshot, write_run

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


def test_amd_gpus_are_read_from_sysfs_in_the_order_of_their_addresses(tmp_path):
    shared = {"vendor": "0x1002", "mem_info_vram_total": "192", "gpu_busy_percent": "88"}
    devices = {
        "card1": (
            "0000:c1:00.0",
            {
                **shared,
                "mem_info_vram_used": "7",
                "unique_id": "ab12",
                "ras/umc_err_count": "ue: 2\nce: 9",
                "hwmon/hwmon3/temp2_label": "junction",
                "hwmon/hwmon3/temp2_input": "71000",
                "hwmon/hwmon3/power1_input": "540000000",
            },
        ),
        "card2": ("0000:05:00.0", {**shared, "gpu_busy_percent": ""}),
        "card0": ("0000:01:00.0", {"vendor": "0x1a03"}),
    }
    for card, (address, files) in devices.items():
        for name, text in files.items():
            (tmp_path / address / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / address / name).write_text(text + "\n")
        (amd.DRM / card).mkdir(parents=True)
        (amd.DRM / card / "device").symlink_to(tmp_path / address)
    uuid = "30303030-3030-3030-3030-303061623132"
    assert read_gpus() == [
        GpuReading(0, total_bytes=192),
        GpuReading(1, uuid, None, 7, 192, 88, 71.0, 540.0, 2),
    ]
    assert read_gpu(uuid).index == 1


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
