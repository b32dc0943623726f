from dmon.actions import record
from dmon.probes.reading import GpuReading
from tests.commands import refused, steps_text


def test_record_adds_a_nodes_gpus_to_a_plain_log(dmon, tmp_path, monkeypatch):
    monkeypatch.setattr(record, "read_gpus", list)
    assert refused(dmon("record", "logs"), "no NVIDIA or AMD GPU")
    gpu = GpuReading(index=0, uuid="GPU-a", used_bytes=3 << 30, total_bytes=80 << 30)
    monkeypatch.setattr(record, "read_gpus", lambda: [gpu])
    recorder = record.GpuRecorder(tmp_path / "logs")
    (tmp_path / "logs/slurm-5.out").write_text(steps_text(1, 5))
    recorder.path.write_text('{"event": "gp')
    recorder.record()
    assert refused(dmon("record", "logs"), "already being recorded")
    assert f"gpu/{recorder.host}/0/used_bytes,{3 << 30}" in dmon("export").out
