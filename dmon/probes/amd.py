"""AMD GPUs, through the files that the amdgpu driver keeps in sysfs."""

import re
import uuid
from pathlib import Path

from dmon.probes.reading import GpuReading

DRM = Path("/sys/class/drm")
AMD_VENDOR = "0x1002"
# The hottest spot is what throttles, and an MI300 has no edge sensor.
SENSORS = ("junction", "edge")


def read_all() -> list[GpuReading]:
    """In the order of their PCI addresses, as amd-smi numbers them, which need not be HIP's."""
    cards = (card / "device" for card in DRM.glob("card*") if re.fullmatch(r"card\d+", card.name))
    devices = sorted(device.resolve() for device in cards if _text(device / "vendor") == AMD_VENDOR)
    return [_read(index, device) for index, device in enumerate(sorted(devices, key=lambda each: each.name))]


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
    )


def _uuid(unique_id: str | None) -> str | None:
    """As torch spells it: HIP takes the 16 characters of the id, in hexadecimal, as the UUID's 16 bytes."""
    if not unique_id or not re.fullmatch(r"[0-9a-f]{1,16}", unique_id):
        return None
    return str(uuid.UUID(bytes=unique_id.zfill(16).encode()))


def _text(path: Path) -> str | None:
    """The one guard around sysfs: a file that is absent, or a GPU that is lost, blanks that reading alone."""
    try:
        return path.read_text(errors="replace").strip() or None
    except OSError:
        return None


def _number(path: Path) -> int | None:
    text = _text(path)
    return int(text) if text and text.isdecimal() else None
