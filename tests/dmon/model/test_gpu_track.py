"""Which GPU's readings a rank gets."""

from tests.logs import GIB, T0, append, record, snapshot, start, write_run


def recorded(folder, host, *uuids, time=T0, **sensors):
    """What `dmon record` writes. A GPU's memory in use is its index."""
    gpus = (
        record("gpu", time, index=index, host=host, uuid=uuid, **{"used_bytes": index, **sensors})
        for index, uuid in enumerate(uuids)
    )
    append(folder / f"gpus-{host}.jsonl", *gpus)


def test_a_rank_gets_the_recorded_gpu_with_its_uuid(tmp_path):
    write_run(tmp_path, 1, 2, gpu_uuid="bb")
    recorded(tmp_path, "node01", "GPU-aa", "GPU-BB")
    run = snapshot(tmp_path)
    assert (run.ranks[0].gpu.index, run.ranks[0].vram_bytes) == (1, 1)
    assert [gpu.index for gpu in run.other_gpus] == [0]


def test_a_gpu_that_a_rank_and_a_recorder_both_read_is_listed_once(tmp_path):
    write_run(tmp_path, 2, 5, gpus=True)
    recorded(tmp_path, "node01.cluster", "GPU-u0", "GPU-u1", "GPU-idle")
    run = snapshot(tmp_path)
    assert [rank.gpu.used_bytes for rank in run.ranks] == [62 * GIB] * 2
    assert [gpu.uuid for gpu in run.other_gpus] == ["GPU-idle"]


def test_hosts_that_repeat_a_uuid_keep_their_own_gpus(tmp_path):
    write_run(tmp_path, 3, 2, host=lambda rank: "abc"[rank], gpu_uuid="GPU-same")
    recorded(tmp_path, "a", "GPU-same", temp_c=40)
    recorded(tmp_path, "b", "GPU-same", temp_c=80)
    assert [rank.gpu and rank.gpu.temp_c for rank in snapshot(tmp_path).ranks] == [40, 80, None]


def test_each_attempt_has_the_gpus_that_it_used(tmp_path):
    write_run(tmp_path, 2, 10, gpu_uuid=lambda rank: "ab"[rank], end=None)
    write_run(tmp_path, 2, 20, first=11, began=T0 + 50, gpu_uuid=lambda rank: "bc"[rank])
    recorded(tmp_path, "node01", "a", "b", time=T0 + 1)
    append(
        tmp_path / "gpus-node01.jsonl",
        record("gpu", T0 + 2, index=1, host="node01", uuid="b", throttle=["thermal"]),
    )
    assert [rank.gpu.uuid for rank in snapshot(tmp_path, at=5).ranks] == ["a", "b"]
    run = snapshot(tmp_path)
    assert [rank.gpu and rank.gpu.uuid for rank in run.ranks] == ["b", None]
    assert [(alert.kind, alert.rank) for alert in run.alerts] == [("gpu_throttle", 1)]


def test_without_sensors_a_gpus_size_is_torchs(tmp_path):
    step = record("step", T0 + 1, step=1, loss=1, vram_bytes=GIB)
    append(tmp_path / "rank0.jsonl", start(0, 1), record("info", T0, gpu_total_bytes=24 * GIB), step)
    (rank,) = snapshot(tmp_path).ranks
    assert (rank.vram_bytes, rank.vram_total_bytes, rank.gpu) == (GIB, 24 * GIB, None)


def test_a_rank_whose_readings_have_stopped_is_not_shown_as_busy(tmp_path):
    last = write_run(tmp_path, 2, 20, gpus=True, end=None)
    assert [rank.gpu.util_pct for rank in snapshot(tmp_path, later_s=600).ranks] == [97, 97]
    append(tmp_path / "rank0.jsonl", record("gpu", last + 40, index=0, uuid="GPU-u0", util_pct=100))
    going_on, stopped = snapshot(tmp_path).ranks
    assert (going_on.gpu.util_pct, stopped.gpu.util_pct, stopped.gpu.used_bytes) == (100, None, 62 * GIB)
