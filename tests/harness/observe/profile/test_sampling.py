"""The sampler favours no place, and leaves the script as it is."""

import json

import pytest

from harness.observe.profile.lines import LineTable, Sample, Source
from tests.logs import profile_of

TRAIN = """
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def step():
    model(X).sum().backward()
    optimizer.step()
def samples():
    lines = "".join(map(Path.read_text, Path().glob("logs/run/rank0.jsonl"))).split("\\n")[:-1]
    return sum(__import__("json").loads(line).get("samples", 0) for line in lines if '"profile"' in line)
"""


@pytest.mark.slow
def test_short_python_between_calls_that_release_the_gil_gets_its_share(train):
    """Both lines are in one phase, so only the samples tell them apart. A plain thread finds next to none."""
    loop = """
spent = [0.0, 0.0]
def hold(end):
    while time.perf_counter() < end: pass
def release():
    time.sleep(0.001)
while samples() < 250:
    step()
    for _ in range(50):
        began = time.perf_counter()
        hold(began + 0.002)
        middle = time.perf_counter()
        release()
        spent = [spent[0] + middle - began, spent[1] + time.perf_counter() - middle]
report(share=spent[0] / sum(spent))
"""
    run = train(TRAIN + loop, ranks=1)
    shares = {line.function: line.share for line in profile_of(run.run_dir).lines}
    # Wide enough for 250 samples, and for a busy machine that delays the sampler.
    assert shares["hold"] / (shares["hold"] + shares["release"]) == pytest.approx(
        run.result()["share"], abs=0.25
    )


@pytest.mark.parametrize(("late_every", "expected"), [(2, False), (1, True)])
def test_a_late_answer_of_the_gpu_counts_only_if_the_line_has_had_no_prompt_one(train, late_every, expected):
    """On busy cores the script runs on while the GPU is asked, and may have launched kernels by then."""
    source = f"""
from harness.observe.profile.sampling import Sampler
turns, kept, thread = __import__("itertools").count(), [], __import__("threading").get_ident()
def is_busy():
    if is_late := next(turns) % {late_every} == 0:
        time.sleep(0.005)
    return is_late
sampler = Sampler(lambda: thread, lambda place, seconds, busy: kept.append(busy), gpu_is_busy=is_busy)
while len(kept) < 30: time.sleep(0.1)
sampler.stop()
report(kept=kept[20:30])
"""
    assert train(source, ranks=1).result()["kept"] == [expected] * 10


def test_the_script_and_its_children_keep_their_switch_interval_and_random_state(train):
    loop = """
sys.setswitchinterval(0.003)
state = random.getstate()
while not samples():
    step(), time.sleep(0.01)
seen = sys.getswitchinterval()
if (child := os.fork()) == 0:
    os._exit(round(sys.getswitchinterval() * 1000))
report(seen=seen, child=os.waitstatus_to_exitcode(os.wait()[1]), is_same=state == random.getstate())
"""
    assert train(TRAIN + loop, ranks=1).result() == {"seen": 0.003, "child": 3, "is_same": True}


@pytest.mark.slow
def test_the_sampler_pauses_while_other_threads_compute(train):
    loop = """
import threading
from harness.observe.profile import sampling
def count():
    while not done: pass
done, low = False, []
threads = [threading.Thread(target=count) for _ in range(4)]
[thread.start() for thread in threads]
step()
while len(low) < 100:
    low.append(sampling._get_interval() < 1e-3), time.sleep(0.03)
done = True
report(low=sum(low))
"""
    assert 0 < train(TRAIN + loop, ranks=1).result()["low"] < 70


def test_sampling_can_be_turned_off(train):
    loop = """
for _ in range(10): step(), time.sleep(0.03)
report(threads=[thread.name for thread in __import__("threading").enumerate()])
"""
    run = train(TRAIN + loop, ranks=1, env={"DMON_NO_SAMPLING": 1})
    profile = profile_of(run.run_dir)
    assert "harness-sampler" not in run.result()["threads"]
    assert profile.lines == () and profile.phases["other"] > 0.5


def test_a_record_lists_the_largest_lines_once_and_masks_their_secrets(tmp_path):
    script = tmp_path / "train.py"
    script.write_text('wandb.login(key="0123abcd", host="https://me:pw@example.org")\n' + "work()\n" * 30)
    samples = [("other", Sample(Source(str(script), line, "f"), 1 / line)) for line in range(1, 31)]
    table = LineTable()
    first, second = table.fields(samples), table.fields(samples)
    assert first["sources"][0][4] == 'wandb.login(key="***", host="https://***@example.org")'
    assert [line[0] for line in first["lines"]] == [*range(16), None]
    assert sum(line[2] for line in first["lines"]) == pytest.approx(3995, abs=8)
    assert second == {"lines": first["lines"], "sources": None} and len(json.dumps(second)) < 400


def test_threads_that_read_the_stack_never_keep_a_variable_alive(train):
    """An iterator that outlived its function on one rank would put the ranks out of step."""
    loop = """
import weakref
from harness.observe import heartbeat
from harness.observe.profile import sampling
sampling.PERIOD_S, sampling.MAX_CPU_SHARE, heartbeat.TICK_S = 1e-4, 1.0, 1e-3
def use(value):
    time.sleep(0)
    return weakref.ref(value)
kept = 0
while samples() < 2000:
    step()
    kept += sum(use(set())() is not None for _ in range(200))
report(kept=kept)
"""
    assert train(TRAIN + loop, ranks=1).result() == {"kept": 0}
