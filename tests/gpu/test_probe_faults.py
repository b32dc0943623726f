"""A fault in a probe of the GPU costs one warning. Steps are still logged, and nothing waits for ever."""

import pytest

from tests.gpu.loops import BEFORE_CAPTURE
from tests.harness.probes import BREAK, guarded_functions

pytestmark = pytest.mark.slow

TRAIN = f"""
harness.attach(name="run")
{BEFORE_CAPTURE}
with torch.cuda.graph(graph):
    step()
    # Long enough for the log's thread to write the earlier steps, which must not break the capture.
    time.sleep(2 * harness.jsonl.writer.WRITE_EVERY_S)
graph.replay()
torch.cuda.synchronize()
error_of(lambda: torch.empty(2**40, device="cuda"))
while not failed_probes:
    time.sleep(0.01)
import atexit; atexit._run_exitfuncs()
"""


@pytest.mark.parametrize(("probe", "function"), list(guarded_functions(on_gpu=True)))
def test_a_probe_that_raises_is_switched_off_alone(train, probe, function):
    run = train(f"{BREAK}break_probe({function!r}){TRAIN}", ranks=1, plain=True)
    warning = f"harness: warning: the {probe} probe failed, and is off from here on: KeyError: 'planted'"
    assert [line for line in run.out().splitlines() if "logging to" not in line] == [warning]
    assert run.column("step")[:2] == [1, 2] and run.records(0, "end")


def test_no_thread_of_the_observer_is_left_inside_the_driver_when_a_script_fails(train):
    """Python aborts if one comes back from there while the interpreter shuts down."""
    source = """
        import atexit, harness, threading
        from harness.observe import recorder
        recorder.CLOSE_TIMEOUT_S = 0.5
        harness.attach(name="run")
        model = mlp().cuda()
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1), X.cuda()
        for seconds in (0, 0, 0, 600):
            kernel(seconds)
            model(x).sum().backward()
            optimizer.step()
        atexit._run_exitfuncs()
        report(threads=[thread.name for thread in threading.enumerate()])
    """
    assert "harness-gpu-clock" not in train(source, ranks=1, plain=True).result()["threads"]
