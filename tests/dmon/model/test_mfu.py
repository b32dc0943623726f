"""A log's own MFU in any unit, and the estimate from what the observer logs."""

import pytest

from dmon.model.gpu_peaks import peak_flops
from dmon.model.mfu import Mfu
from tests.logs import T0, append, observe, record, report, snapshot, write_run

H100 = {"gpu_name": "NVIDIA H100 80GB HBM3", "precision": "bf16", "flops_scope": "rank"}
# At the 4,096 tokens a second of `write_run`, an H100 is at 25%.
FLOPS = 0.25 * 989e12 / 4096


def estimated(folder, ranks=(0, 1), info=None, **options):
    write_run(folder, **options)
    for rank in ranks:
        fields = {**H100, "flops_per_token": FLOPS, **(info or {})}
        append(folder / f"rank{rank}.jsonl", record("info", T0, **fields))
    return folder


@pytest.mark.parametrize(
    ("printed", "share"),
    [
        ("mfu 41.50%", 0.415),
        ("MFU:  0.43%", 0.0043),
        ("MFU (%): 0.50", 0.005),
        ("32.3% bf16 MFU", 0.323),
        ("bf16_mfu: 47.25", 0.4725),
        ("mfu: 0.415", 0.415),
        ("perf/mfu/actor_infer:0.6 | perf/mfu/actor:0.05", 0.05),
        ("throughput/device/mfu: 0.02", 0.02),
        ("mfu: 0.02", None),
        ("mfu: 0.95", None),
        ("mfu -100.00%", None),
        ("mfu 114.07%", None),
        ("mfu 0.00%", None),
        ("mfu nan", None),
        ("eval_mfu 30% | max_mfu 50%", None),
    ],
)
def test_a_printed_figure_is_read_in_its_unit(tmp_path, printed, share):
    (log := tmp_path / "train.log").write_text(
        "".join(f"step {n} | loss 2.{n} | {printed}\n" for n in range(9))
    )
    found = report(observe(log))
    assert (found["mfu"], found["mfu_source"]) == ((pytest.approx(share), "log") if share else (None, None))


def test_a_replay_shows_the_figure_of_its_step_and_the_metric_stays_as_printed(tmp_path):
    lines = (f"iter {n}: loss 2.{n}, time 80.1ms, mfu {10 * n or -100:.2f}%\n" for n in range(5))
    (log := tmp_path / "train.log").write_text("".join(lines))
    assert [snapshot(log, at=step).mfu for step in (0, 2)] == [None, Mfu(0.2, "log")]
    assert report(observe(log))["metrics"]["mfu"]["last"] == 40


@pytest.mark.parametrize(
    ("logged", "info", "expected"),
    [
        (lambda step: 41.0, {}, (0.41, "log")),
        (lambda step: 0.41, {}, (0.41, "log")),
        (lambda step: 0.41 if step > 5 else -100, {}, (0.0041, "log")),
        (lambda step: 0.3, {"flops_per_token": FLOPS / 100}, (0.003, "log")),
        (lambda step: 0.02, {}, (0.25, "estimate")),
    ],
    ids=["percent", "fraction", "placeholder", "percent by the estimate", "no unit"],
)
def test_a_logged_figure_goes_before_the_estimate(tmp_path, logged, info, expected):
    run = estimated(tmp_path, info=info, change=lambda _, step: {"metrics": {"train/MFU": logged(step)}})
    assert snapshot(run).mfu == Mfu(pytest.approx(expected[0]), expected[1])


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({}, 0.25),
        ({"dp_rank": 0}, 0.25),
        ({"dp_rank": 0, "info": {"flops_scope": "model"}}, 0.125),
        ({"gpu_uuid": "shared"}, 0.5),
        ({"ranks": [0]}, None),
        ({"info": {"dp_known": False}}, None),
        ({"info": {"precision": "fp32"}}, None),
        ({"info": {"gpu_name": "NVIDIA Z1"}}, None),
        ({"info": {"flops_per_token": float("nan")}}, None),
        ({"gpus": True, "change": lambda *_: {"gpu": {"partition": "CPX"}}}, None),
    ],
)
def test_the_estimate(tmp_path, options, share):
    assert snapshot(estimated(tmp_path, **options)).mfu == (share and Mfu(pytest.approx(share), "estimate"))


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA H20", 148),
        ("NVIDIA GB200", 2500),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA A10", 125),
        ("NVIDIA L40S", 362),
        ("Tesla V100-SXM2-32GB", 125),
        ("AMD Instinct MI300X", 1307),
        ("AMD Instinct MI250X", 191.5),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", None),
        ("GRID A100D-20C", None),
        ("NVIDIA A40-8Q", None),
        ("NVIDIA RTX A4000", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA GeForce RTX 4090 D", None),
        ("AMD Radeon Graphics", None),
    ],
)
def test_a_peak_goes_by_the_whole_name(name, tflops):
    assert peak_flops(name, "fp16") == (tflops and tflops * 1e12)
