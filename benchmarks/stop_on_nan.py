"""What `--stop-on-nan` adds to a step of one rank: `python -m benchmarks.stop_on_nan`."""

from statistics import median

from benchmarks.harness_cost import MODELS, SHORT_TURNS, job


def added_us(model: str) -> tuple[float, float]:
    """The training thread's processor time that the flag adds, and that of a step without it."""
    harness = ["-m", "harness"]
    with job(harness, 1, model) as without, job([*harness, "--stop-on-nan"], 1, model) as with_flag:
        pairs = [(without()[1], with_flag()[1]) for _ in range(SHORT_TURNS // 4)]
    return median(b - a for a, b in pairs) * 1e6, median(a for a, _ in pairs) * 1e6


if __name__ == "__main__":
    for name in MODELS:
        added, base = added_us(name)
        print(f"{name}: adds {added:,.0f} µs to a step of {base:,.0f} µs ({added / base:.1%})", flush=True)
