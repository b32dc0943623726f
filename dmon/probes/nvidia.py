"""NVIDIA GPUs, through NVML."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from dmon.probes.reading import GpuReading

try:
    import pynvml
except ImportError:  # A training container may hold only torch.
    pynvml = None

# Bits of NVML's clock event mask that slow a busy GPU. Idling and clocks set by the user are left out.
THROTTLE_REASONS = {0x4: "power_cap", 0x8: "hardware", 0x20: "thermal", 0x40: "thermal", 0x80: "power_brake"}


def read_all() -> list[GpuReading]:
    """Each GPU of this host, or its MIG instances, in NVML's order, which need not be CUDA's."""
    count = _ask(lambda: pynvml.nvmlDeviceGetCount()) if _driver_loaded() else None
    readings = []
    for index in range(count or 0):
        if (gpu := _ask(pynvml.nvmlDeviceGetHandleByIndex, index)) is None:
            readings.append(GpuReading(index))
        else:
            readings += [_read(gpu, index, each) for each in _instances(gpu)] or [_read(gpu, index)]
    return readings


def read_one(uuid: str) -> GpuReading | None:
    """The GPU or the MIG instance that this process uses, from the UUID that CUDA gives for it."""
    if not _driver_loaded():
        return None
    if (gpu := _ask(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}")) is not None:
        if not _has_mig(gpu):
            return _read(gpu, _index_of(gpu))
        # CUDA may give an instance the UUID of its whole GPU.
        if (instance := _own_instance(_instances(gpu))) is None:
            return replace(_read(gpu, _index_of(gpu)), used_bytes=None, total_bytes=None, partition="MIG")
    elif (instance := _ask(pynvml.nvmlDeviceGetHandleByUUID, f"MIG-{uuid}")) is None:
        return None
    elif (gpu := _ask(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, instance)) is None:
        gpu = instance
    return _read(gpu, _index_of(gpu), instance)


def gpu_of_each_process() -> dict[int, int]:
    """The GPU on which each pid holds the most memory. In a container, the pids are the host's."""
    count = _ask(lambda: pynvml.nvmlDeviceGetCount()) if _driver_loaded() else None
    held = []
    for index in range(count or 0):
        gpu = _ask(pynvml.nvmlDeviceGetHandleByIndex, index)
        processes = gpu is not None and _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, gpu)
        held += [(process.usedGpuMemory or 0, process.pid, index) for process in processes or ()]
    return {pid: index for _, pid, index in sorted(held)}


def processes_on(uuid: str) -> dict[int, int]:
    """The bytes that each pid holds of the GPU or the MIG instance with this UUID, where NVML tells."""
    if not _driver_loaded():
        return {}
    handles = (_ask(pynvml.nvmlDeviceGetHandleByUUID, f"{kind}-{uuid}") for kind in ("GPU", "MIG"))
    gpu = next((handle for handle in handles if handle is not None), None)
    gpu = _own_instance(_instances(gpu)) if gpu is not None and _has_mig(gpu) else gpu
    processes = gpu is not None and _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, gpu)
    return {process.pid: process.usedGpuMemory for process in processes or () if process.usedGpuMemory}


@cache
def _driver_loaded() -> bool:
    return pynvml is not None and _ask(lambda: pynvml.nvmlInit() or True) is not None


def _ask(call: Callable[..., Any], *args: object) -> Any:
    """The one guard around NVML: an unsupported reading or a lost GPU blanks that reading alone."""
    try:
        return call(*args)
    except pynvml.NVMLError:
        return None


def _index_of(gpu: object) -> int:
    return _ask(pynvml.nvmlDeviceGetIndex, gpu) or 0


def _has_mig(gpu: object) -> bool:
    current, _pending = _ask(pynvml.nvmlDeviceGetMigMode, gpu) or (None, None)
    return bool(current == pynvml.NVML_DEVICE_MIG_ENABLE)


def _instances(gpu: object) -> list[object]:
    """Its MIG instances, as far as this process may see them."""
    slots = _ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, gpu) if _has_mig(gpu) else None
    handles = (_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, slot) for slot in range(slots or 0))
    return [handle for handle in handles if handle is not None]


def _own_instance(instances: list[object]) -> object | None:
    """The only one that there is, that CUDA_VISIBLE_DEVICES names, or that runs this process."""
    names = tuple(
        name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name[:4] == "MIG-"
    )

    def is_named(instance: object) -> bool:
        return bool((_ask(pynvml.nvmlDeviceGetUUID, instance) or "").startswith(names))

    def runs_this_process(instance: object) -> bool:
        processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, instance) or ()
        return any(process.pid == os.getpid() for process in processes)

    for is_own in (lambda _: True, is_named, runs_this_process):
        if len(found := [instance for instance in instances if is_own(instance)]) == 1:
            return found[0]
    return None


def _read(gpu: object, index: int, instance: object | None = None) -> GpuReading:
    """A MIG instance has its own memory, and shares the sensors of its GPU."""
    own = gpu if instance is None else instance
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, own)
    use = _ask(pynvml.nvmlDeviceGetUtilizationRates, own)
    milliwatts = _ask(pynvml.nvmlDeviceGetPowerUsage, gpu)
    # The older names of this call and of the temperature's are the ones that every driver has.
    mask = _ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, gpu)
    reasons = dict.fromkeys(reason for bit, reason in THROTTLE_REASONS.items() if (mask or 0) & bit)
    return GpuReading(
        index=index,
        uuid=_ask(pynvml.nvmlDeviceGetUUID, own),
        name=_ask(pynvml.nvmlDeviceGetName, own),
        used_bytes=None if memory is None else memory.used,
        total_bytes=None if memory is None else memory.total,
        util_pct=None if use is None else use.gpu,
        temp_c=_ask(pynvml.nvmlDeviceGetTemperature, gpu, pynvml.NVML_TEMPERATURE_GPU),
        power_w=None if milliwatts is None else milliwatts / 1000,
        ecc_errors=_ask(
            pynvml.nvmlDeviceGetTotalEccErrors,
            gpu,
            pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
            pynvml.NVML_VOLATILE_ECC,
        ),
        throttle=None if mask is None else tuple(reasons),
        partition=None if instance is None else "MIG",
    )
