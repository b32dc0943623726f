import pytest

from tests import logs
from tests.commands import dmon  # noqa: F401


@pytest.fixture
def sweep(tmp_path):
    """Three runs under logs/: slow, fast, and broken, whose rank 1 raised."""
    for number, name in enumerate(("slow", "fast", "broken")):
        argv = ["train.py", "--seed", "0", "--lr", f"0.{number + 1}"]
        end = None if name == "broken" else "finished"
        options = {"step_s": 2.5 if name == "fast" else 2.0, "began": logs.T0 + number * 1000, "end": end}
        folder = tmp_path / "logs" / name
        ranks, steps = (4, 30) if name == "fast" else (2, 20)
        last = logs.write_run(folder, ranks, steps, argv=argv, job_id=str(100 + number), **options)
    error = {"type": "KeyError", "message": "'label'", "traceback": "KeyError: 'label'"}
    logs.append(folder / "rank1.jsonl", logs.record("end", last, status="failed", error=error))
    logs.append(folder / "rank0.jsonl", logs.record("end", last + 1, status="stopped"))
