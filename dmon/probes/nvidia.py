"""NVIDIA GPUs, through NVML."""

from collections.abc import Callable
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
    """Every GPU of this host, in NVML's order, which need not be CUDA's."""
    count = _ask(lambda: pynvml.nvmlDeviceGetCount()) if _driver_loaded() else None
    return [_read(index) for index in range(count or 0)]


def read_one(uuid: str) -> GpuReading | None:
    """The GPU with this UUID, which torch spells without NVML's `GPU-` in front."""
    if not _driver_loaded():
        return None
    spellings = [uuid] if uuid.startswith(("GPU-", "MIG-")) else [f"GPU-{uuid}", f"MIG-{uuid}"]
    for spelling in spellings:
        if (handle := _ask(pynvml.nvmlDeviceGetHandleByUUID, spelling)) is not None:
            return _read_handle(handle, _index_of(handle))
    return None


@cache
def _driver_loaded() -> bool:
    return pynvml is not None and _ask(lambda: pynvml.nvmlInit() or True) is not None


def _ask(call: Callable[..., Any], *args: object) -> Any:
    """The one guard around NVML: an unsupported reading or a lost GPU blanks that reading alone."""
    try:
        return call(*args)
    except pynvml.NVMLError:
        return None


def _index_of(handle: object) -> int:
    """A MIG instance goes by the index of the GPU that it is cut from."""
    parent = _ask(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, handle)
    return _ask(pynvml.nvmlDeviceGetIndex, handle if parent is None else parent) or 0


def _read(index: int) -> GpuReading:
    handle = _ask(pynvml.nvmlDeviceGetHandleByIndex, index)
    return GpuReading(index) if handle is None else _read_handle(handle, index)


def _read_handle(handle: object, index: int) -> GpuReading:
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    use = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _ask(pynvml.nvmlDeviceGetPowerUsage, handle)
    # The older names of this call and of the temperature's are the ones that every driver has.
    mask = _ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    reasons = dict.fromkeys(reason for bit, reason in THROTTLE_REASONS.items() if (mask or 0) & bit)
    return GpuReading(
        index=index,
        uuid=_ask(pynvml.nvmlDeviceGetUUID, handle),
        name=_ask(pynvml.nvmlDeviceGetName, handle),
        used_bytes=None if memory is None else memory.used,
        total_bytes=None if memory is None else memory.total,
        util_pct=None if use is None else use.gpu,
        temp_c=_ask(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
        power_w=None if milliwatts is None else milliwatts / 1000,
        ecc_errors=_ask(
            pynvml.nvmlDeviceGetTotalEccErrors,
            handle,
            pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
            pynvml.NVML_VOLATILE_ECC,
        ),
        throttle=None if mask is None else tuple(reasons),
    )
