"""Reads and sets the variables that tell the driver which GPUs to show, and in what order.

Nothing here starts the driver, which reads them once. Uses torch's private `cuda._is_compiled`,
`cuda._device_count_nvml` and `cuda._device_count_amdsmi`.
"""

import os
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import torch

# CUDA and ROCm open these as they start. NVML, which reads the sensors, does not.
DRIVER_FILES = ("/dev/nvidia-uvm", "/dev/kfd")


def settings() -> dict[str, str]:
    """The variables that are set, the innermost first. On AMD, the first two count within the third."""
    amd = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
    variables = amd if torch.version.hip else ("CUDA_VISIBLE_DEVICES",)
    return {name: os.environ[name] for name in variables if name in os.environ}


def restore(earlier: dict[str, str]) -> None:
    for name in settings():
        del os.environ[name]
    os.environ.update(earlier)


def names() -> list[str]:
    """The indices or UUIDs of the GPUs that the driver would show if it started now, as `show` takes them."""
    count = _count()
    for variable, text in settings().items():
        if variable != "ROCR_VISIBLE_DEVICES":
            listed = [name.strip() for name in text.split(",")]
            # Most drivers show a process only the first MIG instance of the list, whichever that is.
            return listed if count and all(name.startswith("MIG-") for name in listed) else listed[:count]
    return [str(index) for index in range(count)]


def count_asked_for() -> int | None:
    """The entries of the list, whether or not such GPUs exist. "" and "-1" ask for none."""
    for text in settings().values():
        entries = (name.strip() for name in text.split(","))
        return len(list(takewhile(lambda name: name and not name.startswith("-"), entries)))
    return None


def show(gpus: list[str]) -> None:
    os.environ["HIP_VISIBLE_DEVICES" if torch.version.hip else "CUDA_VISIBLE_DEVICES"] = ",".join(gpus)


def is_driver_started() -> bool:
    """Another library, such as CuPy, can start it without torch."""
    with suppress(OSError):
        for link in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                if str(link.readlink()) in DRIVER_FILES:
                    return True
    return False


def _count() -> int:
    if not torch.cuda._is_compiled():
        return 0
    count = torch.cuda._device_count_amdsmi() if torch.version.hip else torch.cuda._device_count_nvml()
    if count >= 0:
        return count
    # With MIG, or without the management library, only the driver can count. A child process asks it.
    if (child := os.fork()) == 0:
        try:
            count = torch.cuda.device_count()
        finally:
            os._exit(max(count, 0))
    return max(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), 0)
