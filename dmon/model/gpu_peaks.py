"""The peak speed of each GPU's matrix products, from its maker's data sheet."""

import re
from functools import cache

_PRECISIONS = ("bf16", "fp16", "tf32", "fp32")
# TFLOP/s without sparsity, with sums in 32 bits, and for one device as torch sees it. The first name that
# matches counts. A GPU that has no TF32 computes in fp32 when asked for it.
_TFLOPS: dict[str, tuple[float | None, ...]] = {
    r"GB200|GB300": (2500, 2500, 1250, 80),
    r"B200|B300": (2250, 2250, 1125, 75),
    r"H[12]00 NVL": (835, 835, 418, 60),
    r"H[18]00 PCIE": (756, 756, 378, 51),
    r"H100|H200|GH200|H800(?! NVL)": (989, 989, 495, 67),
    r"H20": (148, 148, 74, 44),
    r"A100|A800(?! 40GB ACTIVE)": (312, 312, 156, 19.5),
    r"A40": (149.7, 149.7, 74.8, 37.4),
    r"A30": (165, 165, 82, 10.3),
    r"A10": (125, 125, 62.5, 31.2),
    r"A10G": (70, 70, 35, 31.5),
    r"L40S": (362, 362, 183, 91.6),
    r"L40": (181, 181, 90.5, 90.5),
    r"L20": (119.5, 119.5, 59.8, 59.8),
    r"L4": (121, 121, 60, 30.3),
    r"RTX A6000": (154.8, 154.8, 77.4, 38.7),
    r"RTX A5000": (111.1, 111.1, 55.6, 27.8),
    r"RTX 6000 ADA": (364, 364, 182, 91.1),
    r"RTX 5090": (209.5, 209.5, 104.8, 104.8),
    r"RTX 4090": (165.2, 165.2, 82.6, 82.6),
    r"RTX 3090 TI": (80, 80, 40, 40),
    r"RTX 3090": (71, 71, 35.6, 35.6),
    r"V100S": (None, 130, 16.4, 16.4),
    r"V100 SXM2": (None, 125, 15.7, 15.7),
    r"V100 PCIE": (None, 112, 14, 14),
    r"T4": (None, 65, 8.1, 8.1),
    # Whether ROCm uses TF32 when asked for it depends on its version and its variables.
    r"MI355X": (2517, 2517, None, 157.3),
    r"MI350X": (2307, 2307, None, 144.2),
    r"MI300X|MI325X": (1307, 1307, None, 163.4),
    r"MI300A": (981, 981, None, 122.6),
    # Each half of an MI250 is a device. Some drivers call both models `MI250X/MI250`, which differ by 5%.
    r"MI250X": (191.5, 191.5, 47.9, 47.9),
    r"MI250|MI210": (181, 181, 45.3, 45.3),
    r"MI100": (92.3, 184.6, 46.1, 46.1),
}
# A part of a GPU, such as `A100-4C` or `H100 MIG 1g.10gb`, or a slower model of the same name.
_NOT_THE_WHOLE = re.compile(r"\b(?:MIG|GRID|\d+[ABCQ]|LAPTOP|MOBILE|D|DD)\b")


@cache
def peak_flops(gpu_name: str, precision: str) -> float | None:
    """FLOP/s, or None for a GPU or a precision that is not listed."""
    name = " ".join(re.findall(r"[A-Z0-9]+", gpu_name.upper()))
    if precision not in _PRECISIONS or _NOT_THE_WHOLE.search(name):
        return None
    row = next((row for pattern, row in _TFLOPS.items() if re.search(rf"\b(?:{pattern})\b", name)), None)
    tflops = row[_PRECISIONS.index(precision)] if row else None
    return None if tflops is None else tflops * 1e12
