"""Why an AMD GPU is slowed, from amdgpu's binary `gpu_metrics` file.

The layouts are the kernel's `gpu_metrics_v1_*` in kgd_pp_interface.h, and the bits its `SMU_THROTTLER_*` in
amdgpu_smu.h. Versions 1.0 to 1.2, 1.4 and 1.5 have only bits whose meaning differs from chip to chip, so
their reasons are unknown, as are those of APUs and of any later version.
"""

import struct
from collections.abc import Hashable

# Version 1.3 (MI200, Radeon) has a bit for each limit that holds now, in `indep_throttle_status`.
_HOTSPOT_AND_BITS = struct.Struct("<6xH104xQ")
_BITS = {
    "power_cap": (*range(8), *range(16, 24), 56, 57),  # Power, current, and the limits for the chip's life
    "thermal": tuple(range(32, 46)),
    "hardware": (46, 47),  # PROCHOT, which the board asserts
}
# Radeons from RDNA 3 on set the hotspot's bit at any temperature, so it counts only near their limit.
_HOTSPOT_BIT, HOT_C = 36, 90

# Later versions (MI300 and on) count the firmware's cycles, and then those in which each of these held.
_COUNTED = ("hardware", "power_cap", "thermal", "thermal", "thermal")
_COUNTERS = struct.Struct("<6I")
_COUNTERS_AT = {(1, 6): 32, (1, 7): 40, (1, 8): 40}
# Version 1.9 is a list of attributes, in which the same counters have these ids.
_COUNTER_IDS = range(9, 15)
# A limit that held in a smaller share of the cycles has cost no time that anyone would notice.
MIN_SHARE = 0.01


class ThrottleReader:
    """Keeps each GPU's last counters, since only their growth tells what slows it now."""

    def __init__(self) -> None:
        self._last: dict[Hashable, tuple[int, ...]] = {}

    def reasons(self, gpu: Hashable, metrics: bytes) -> tuple[str, ...] | None:
        """None if they are unknown, as they are at the first reading of a GPU that counts."""
        try:
            version = struct.unpack_from("<2x2B", metrics)
            if version == (1, 3):
                return _from_bits(*_HOTSPOT_AND_BITS.unpack_from(metrics))
            if version == (1, 9):
                return self._from_counters(gpu, _listed_counters(metrics))
            return self._from_counters(gpu, _COUNTERS.unpack_from(metrics, _COUNTERS_AT[version]))
        except (struct.error, KeyError):
            return None

    def _from_counters(self, gpu: Hashable, counters: tuple[int, ...]) -> tuple[str, ...] | None:
        before, self._last[gpu] = self._last.get(gpu, counters), counters
        cycles, *held = (now - then for now, then in zip(counters, before, strict=True))
        # The driver leaves all bits set in what it does not fill in, and a reset starts the counters again.
        if cycles <= 0 or min(held) < 0 or {2**32 - 1, 2**64 - 1} & set(counters):
            return None
        found = (reason for reason, count in zip(_COUNTED, held, strict=True) if count >= MIN_SHARE * cycles)
        return tuple(dict.fromkeys(found))


def _from_bits(hotspot_c: int, bits: int) -> tuple[str, ...] | None:
    if bits == 2**64 - 1:
        return None
    if hotspot_c < HOT_C:
        bits &= ~(1 << _HOTSPOT_BIT)
    return tuple(reason for reason, places in _BITS.items() if any(bits >> place & 1 for place in places))


def _listed_counters(metrics: bytes) -> tuple[int, ...]:
    """Each attribute is eight bytes that hold its type, id and count, and then its values, unpadded."""
    (attributes,), at, values = struct.unpack_from("<4xi", metrics), 8, {}
    for _ in range(attributes):
        (code,) = struct.unpack_from("<Q", metrics, at)
        size, count = 1 << (code >> 20 & 0xF) // 2, code & 0x3FF
        values[code >> 10 & 0x3FF] = int.from_bytes(
            struct.unpack_from(f"{size}s", metrics, at + 8)[0], "little"
        )
        at += 8 + size * count
    return tuple(values[each] for each in _COUNTER_IDS)
