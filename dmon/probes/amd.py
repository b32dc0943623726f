"""AMD GPUs, through the files that the amdgpu driver keeps in sysfs."""

import re
import uuid
from dataclasses import replace
from pathlib import Path

from dmon.probes.amd_throttle import ThrottleReader
from dmon.probes.reading import GpuReading

DRM = Path("/sys/class/drm")
AMD_VENDOR = "0x1002"
# The hottest spot is what throttles, and an MI300 has no edge sensor.
SENSORS = ("junction", "edge")
# The modes in which an MI300 appears to HIP as several devices.
PARTITIONED = ("DPX", "TPX", "QPX", "CPX")
_throttles = ThrottleReader()


def read_all() -> list[GpuReading]:
    """Whole GPUs, partitioned or not."""
    return [_read(index, device) for index, device in enumerate(_devices())]


def read_one(hip_uuid: str, pci_address: str | None) -> GpuReading | None:
    """The device that HIP knows by these. The address goes first: HIP's UUID can differ from sysfs's."""
    devices = _devices()
    found = [device for device in devices if device.name.rpartition(".")[0] == pci_address]
    if len(found) != 1:
        found = [device for device in devices if _uuid(_text(device / "unique_id")) == hip_uuid]
    if len(found) != 1:
        return None
    whole = _read(devices.index(found[0]), found[0])
    if (mode := _text(found[0] / "current_compute_partition")) not in PARTITIONED:
        return whole
    # sysfs gives the memory and the utilisation only for all partitions together.
    return replace(whole, uuid=hip_uuid, used_bytes=None, total_bytes=None, util_pct=None, partition=mode)


def _devices() -> list[Path]:
    """In the order of their PCI addresses, as amd-smi numbers them, which need not be HIP's."""
    cards = (card / "device" for card in DRM.glob("card*") if re.fullmatch(r"card\d+", card.name))
    devices = {device.resolve() for device in cards if _text(device / "vendor") == AMD_VENDOR}
    return sorted(devices, key=lambda device: device.name)


def _read(index: int, device: Path) -> GpuReading:
    hwmon = next(device.glob("hwmon/hwmon*"), device)
    labels = {_text(label): label.name.replace("label", "input") for label in hwmon.glob("temp*_label")}
    temperatures = (_number(hwmon / labels[sensor]) for sensor in SENSORS if sensor in labels)
    millidegrees = next((value for value in temperatures if value is not None), None)
    microwatts = _number(hwmon / "power1_average") or _number(hwmon / "power1_input")
    uncorrected = re.search(r"ue: (\d+)", _text(device / "ras/umc_err_count") or "")
    return GpuReading(
        index=index,
        uuid=_uuid(_text(device / "unique_id")),
        name=_text(device / "product_name"),
        used_bytes=_number(device / "mem_info_vram_used"),
        total_bytes=_number(device / "mem_info_vram_total"),
        util_pct=_number(device / "gpu_busy_percent"),
        temp_c=None if millidegrees is None else millidegrees / 1000,
        power_w=None if microwatts is None else microwatts / 1e6,
        ecc_errors=int(uncorrected[1]) if uncorrected else None,
        throttle=_throttles.reasons(device, _bytes(device / "gpu_metrics")),
    )


def _uuid(unique_id: str | None) -> str | None:
    """As torch spells it: HIP takes the 16 characters of the id, in hexadecimal, as the UUID's 16 bytes."""
    if not unique_id or not re.fullmatch(r"[0-9a-f]{1,16}", unique_id):
        return None
    return str(uuid.UUID(bytes=unique_id.zfill(16).encode()))


def _bytes(path: Path) -> bytes:
    """The one guard around sysfs: a file that is absent, or a GPU that is lost, blanks that reading alone."""
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _text(path: Path) -> str | None:
    return _bytes(path).decode(errors="replace").strip() or None


def _number(path: Path) -> int | None:
    text = _text(path)
    return int(text) if text and text.isdecimal() else None
