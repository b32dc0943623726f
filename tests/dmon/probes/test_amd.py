"""The AMD probe at the driver's edge: a sysfs tree on disk."""

import ctypes
import struct
import uuid
from ctypes import c_uint8, c_uint16, c_uint32, c_uint64

import pytest

from dmon.probes import amd, nvidia
from dmon.probes.gpus import read_gpu, read_gpus
from dmon.probes.reading import GpuReading

HIP_UUID = str(uuid.UUID(bytes=b"000000000000ab12"))
SHARED = {"vendor": "0x1002", "mem_info_vram_total": "192", "gpu_busy_percent": "88"}
WHOLE = GpuReading(1, HIP_UUID, None, 7, 192, 88, 71.0, 540.0, 2)


@pytest.fixture(autouse=True)
def device(monkeypatch, tmp_path):
    """The folder of the second of two GPUs, which are beside another vendor's and a partition's card."""
    monkeypatch.setattr(amd, "DRM", tmp_path / "drm")
    monkeypatch.setattr(nvidia, "_driver_loaded", lambda: False)
    sensors = {"temp2_label": "junction", "temp2_input": "71000", "power1_input": "540000000"}
    second = {**SHARED, "mem_info_vram_used": "7", "unique_id": "ab12", "ras/umc_err_count": "ue: 2\nce: 9"}
    devices = {
        "0000:01:00.0": {"vendor": "0x1a03"},
        "0000:c1:00.0": second | {f"hwmon/hwmon3/{name}": text for name, text in sensors.items()},
        "amdgpu_xcp_0": {"modalias": "platform:amdgpu_xcp_0"},
        "0000:05:00.0": {**SHARED, "gpu_busy_percent": ""},
    }
    for card, (address, files) in enumerate(devices.items()):
        for name, text in files.items():
            (tmp_path / address / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / address / name).write_text(text + "\n")
        (amd.DRM / f"card{card}").mkdir(parents=True)
        (amd.DRM / f"card{card}/device").symlink_to(tmp_path / address)
    return tmp_path / "0000:c1:00.0"


def test_gpus_are_read_in_the_order_of_their_addresses():
    assert read_gpus() == [GpuReading(0, total_bytes=192), WHOLE]


def test_a_gpu_is_found_by_its_address_or_else_by_its_uuid():
    assert read_gpu(HIP_UUID) == read_gpu(f"GPU-{HIP_UUID}") == read_gpu("another", "0000:c1:00") == WHOLE
    assert read_gpu(HIP_UUID, "0000:05:00").index == 0
    assert read_gpu("another", "0000:01:00") is None


def test_a_uuid_that_two_gpus_share_finds_neither(device):
    (device.with_name("0000:05:00.0") / "unique_id").write_text("ab12\n")
    assert read_gpu(HIP_UUID) is None


def test_a_partition_does_not_get_the_memory_or_the_utilisation_of_its_whole_gpu(device):
    (device / "current_compute_partition").write_text("SPX\n")
    assert read_gpu("part", "0000:c1:00") == WHOLE
    (device / "current_compute_partition").write_text("CPX\n")
    sensors = {"temp_c": 71.0, "power_w": 540.0, "ecc_errors": 2}
    assert read_gpu("part", "0000:c1:00") == GpuReading(1, "part", **sensors, partition="CPX")
    assert read_gpus()[1] == WHOLE


def c_struct(version, *fields):
    """As the compiler lays out the kernel's struct. A field is a type, or a type and its value."""
    fields = [c_uint16, (c_uint8, 1), (c_uint8, version), *fields]
    pairs = [field if isinstance(field, tuple) else (field, 0) for field in fields]
    members = [(f"field{place}", kind) for place, (kind, _) in enumerate(pairs)]
    return bytes(type("Metrics", (ctypes.Structure,), {"_fields_": members})(*(value for _, value in pairs)))


def version_3(hotspot_c, bits):
    temperatures_to_power = [c_uint16, (c_uint16, hotspot_c), *[c_uint16] * 8]
    clocks_to_activity = [*[c_uint16] * 14, c_uint32, *[c_uint16] * 4, c_uint32, c_uint32]
    hbm_to_voltages = [*[c_uint16] * 4, c_uint64, *[c_uint16] * 4]
    fields = [*temperatures_to_power, c_uint64, c_uint64, *clocks_to_activity, *hbm_to_voltages]
    return c_struct(3, *fields, (c_uint64, bits))


def with_counters(version, *counters):
    """They are: all cycles, PROCHOT, power, and the heat of the socket, the regulators and the HBM."""
    if version < 9:
        before = [*[c_uint16] * 6, *[c_uint64] * (2 if version == 6 else 3)]
        return c_struct(version, *before, *((c_uint32, count) for count in counters), c_uint32)
    clocks = struct.pack("<Q3H", 1 << 24 | 2 << 20 | 33 << 10 | 3, 1, 2, 3)
    listed = (struct.pack("<QI", 4 << 20 | at << 10 | 1, count) for at, count in enumerate(counters, 9))
    return struct.pack("<H2Bi", 0, 1, 9, 7) + clocks + b"".join(listed)


@pytest.fixture
def throttle(device):
    def read(metrics):
        (device / "gpu_metrics").write_bytes(metrics)
        return read_gpu(HIP_UUID).throttle

    return read


def test_version_3_gives_the_limits_that_hold(throttle):
    assert len(version_3(0, 0)) == 120
    assert throttle(version_3(60, 0)) == ()
    assert throttle(version_3(60, 1 | 1 << 34 | 1 << 47)) == ("power_cap", "thermal", "hardware")
    assert throttle(version_3(60, 2**64 - 1)) is None


def test_a_cool_hotspot_is_no_reason(throttle):
    assert [throttle(version_3(degrees, 1 << 36)) for degrees in (41, 104)] == [(), ("thermal",)]


@pytest.mark.parametrize("version", [6, 7, 8, 9])
def test_later_versions_give_the_limits_that_held_since_the_last_reading(throttle, version):
    assert throttle(with_counters(version, 9000, 500, 500, 500, 0, 0)) is None
    assert throttle(with_counters(version, 14_000, 500, 500, 501, 0, 0)) == ()
    assert throttle(with_counters(version, 19_000, 500, 4000, 501, 0, 900)) == ("power_cap", "thermal")
    assert throttle(with_counters(version, 24_000, 900, 4000, 501, 0, 900)) == ("hardware",)
    assert throttle(with_counters(version, 100, 0, 0, 0, 0, 0)) is None
    unfilled = [2**32 - 1] * 5
    assert [throttle(with_counters(version, cycles, *unfilled)) for cycles in (200, 300)] == [None, None]


@pytest.mark.parametrize("version", [b"\1\2", b"\1\5", b"\1\x0a", b"\2\2", b"\3\0"])
def test_an_unknown_version_gives_unknown_reasons(throttle, version):
    assert [throttle(b"\0\1" + version + bytes([fill]) * 252) for fill in (1, 2)] == [None, None]


def test_a_file_that_is_cut_short_gives_unknown_reasons(throttle):
    for whole in (version_3(60, 1), with_counters(9, 1, 1, 1, 1, 1, 1)):
        assert {throttle(whole[:length]) for length in range(len(whole))} == {None}
