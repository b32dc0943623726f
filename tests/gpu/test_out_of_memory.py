"""Each cause of running out of memory gets its own remedy, and what only resembles it does not.

The GPUs have 16 GiB. Large tensors are never written to, so they cost the host nothing.
"""

import sys

import pytest

from tests.harness.jobs import run, write_script
from tests.logs import GIB, snapshot

JOB = """
import subprocess
def take(gib): return torch.empty(int(gib * 2**30), dtype=torch.uint8, device="cuda")
def weights(gib, **options): return nn.Parameter(torch.empty(int(gib * 2**28), **options))
class Keep(torch.autograd.Function):
    @staticmethod
    def forward(context, x, gib):
        context.save_for_backward(*(take(1 / 8) for _ in range(round(gib * 8))))
        return x.clone()
    backward = staticmethod(lambda context, gradient: (gradient, None))
class Net(nn.Module):
    "Keeps 1 GiB for each 100 tokens."
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(4, 4)
    def forward(self, tokens): return Keep.apply(self.words(tokens), tokens.numel() / 100).sum()
def text(length): return torch.zeros(1, length, dtype=torch.long, device="cuda")
def step(length=400):
    optimizer.zero_grad()
    model(text(length)).backward()
    optimizer.step()
def steps(count, length=400): [step(length) for _ in range(count)]
def neighbour(gib):
    "Another program, which ends with this one."
    code = f"import torch; held = torch.empty({int(gib * 2**28) + 1}, device='cuda'); print(); input()"
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    others.append(subprocess.Popen([sys.executable, "-uc", code], **pipes))
    others[-1].stdout.readline()
def fragment():
    "Leaves 1.9 GiB unused in each of six segments."
    wholes = [take(2) for _ in range(6)]
    torch.cuda.empty_cache()
    del wholes
    pairs = [(take(0.1), take(1.85)) for _ in range(6)]
    return [small for small, _ in pairs]
others, kept = [], []
model = Net().cuda()
optimizer = torch.optim.Adam(model.parameters())
"""
LARGE = "optimizer.add_param_group(dict(params=[weights(1, device='cuda') for _ in range({})]))"
# These weights are copied, so they do cost the host its memory.
MOVE = "nn.ParameterList(weights(1 / 32) for _ in range(64)).cuda()"
TINY_GPU = {"SIM_MEMORY_GIB": 0.25, "SIM_CONTEXT_MIB": 8}
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
slow = pytest.mark.slow


@pytest.fixture
def small_gpu(tmp_path):
    """Of its own, since an earlier test's neighbour may not have ended yet."""
    return {"SIM_MEMORY_GIB": 16, "SIM_MACHINE": tmp_path}


def case(name, source, reason, words, env=None, marks=()):
    return pytest.param(source, reason, words, env or {}, id=name, marks=marks)


CASES = [
    case("moved to the GPU", MOVE, "model", "2.0 GiB", TINY_GPU),
    case(
        "built on the GPU", "nn.ParameterList(weights(1, device='cuda') for _ in range(20))", "model", "FSDP"
    ),
    case("no batch would fit beside Adam", f"{LARGE.format(5)}; step(1200)", "model", "20.0 GiB"),
    case("the model would fit", f"{LARGE.format(1)}; step(2000)", "activations", "micro-batch"),
    case("an ordinary batch", "step(2000)", "activations", "micro-batch"),
    case("a large context", "step(1400)", "activations", "micro-batch", {"SIM_CONTEXT_MIB": 3000}),
    case(
        "a large context in a container",
        "step(1400)",
        "activations",
        "micro-batch",
        {"SIM_CONTEXT_MIB": 3000, "SIM_CONTAINER": 1},
    ),
    case("a long batch", "steps(5); step(300); step(2000)", "long_batch", "5.0 times"),
    case(
        "one in a second tower",
        "steps(5); model(text(1400)) + Net().cuda()(text(1400))",
        "long_batch",
        "3.5 times",
    ),
    case(
        "one that outweighs a leak",
        "for _ in range(20): kept.append(take(0.125)); step()\nstep(2000)",
        "long_batch",
        "5.0 times",
    ),
    case("a slightly longer batch", "steps(5, 1500); step(1600)", "activations", "micro-batch"),
    case(
        "a leak", "while True: kept.append(take(0.25)); step()", "leak", "256 MiB a step since about step 1"
    ),
    case("a late leak", "steps(40)\nwhile True: kept.append(take(1)); step()", "leak", "1.0 GiB a step"),
    case("kept graphs", "while True: kept.append(model(text(100))); step(100)", "leak", "1.0 GiB a step"),
    case(
        "a leak beside longer and shorter batches",
        "for n in range(999): kept.append(take(0.125)); step(100 + n * 137 % 500)",
        "leak",
        "128 MiB",
    ),
    case("one jump is no leak", "steps(5); kept = take(10); steps(5); take(6)", "unknown", "Earlier steps"),
    case(
        "evaluation with gradients",
        "steps(3); model.eval(); sum(model(text(100)) for _ in range(99))",
        "leak",
        "no_grad",
    ),
    case(
        "evaluation without",
        "steps(3); model.eval()\nwith torch.no_grad(): model(text(2000))",
        "activations",
        "The evaluation",
    ),
    case(
        "fragmentation", "steps(3); kept = fragment(); take(5)", "fragmentation", "expandable_segments:True"
    ),
    case("expandable already", "steps(3); kept = fragment(); take(5); take(15)", "unknown", "", EXPANDABLE),
    case("more than is unused", "steps(3); kept = fragment(); take(15.3)", "unknown", "Earlier steps"),
    case("more than the GPU", "steps(3); kept = fragment(); take(100)", "one_tensor", "100.0 GiB"),
    case(
        "a limit",
        "torch.cuda.set_per_process_memory_fraction(0.25); step(800)",
        "activations",
        "micro-batch",
    ),
    case(
        "a checkpoint",
        "torch.save(torch.ones(2**22, device='cuda'), 'c.pt'); torch.cuda.empty_cache()\n"
        "kept = take(torch.cuda.mem_get_info()[0] / 2**30 - 0.01); torch.load('c.pt')",
        "loading",
        "map_location",
    ),
    case("a neighbour", "neighbour(12); step()", "neighbour", "(pid "),
    case(
        "one that comes",
        "steps(3, 1400); torch.cuda.empty_cache(); neighbour(1); step(1450)",
        "neighbour",
        "1.5 GiB",
        marks=slow,
    ),
    case("one in a container", "neighbour(12); step()", "neighbour", "12.5 GiB", {"SIM_CONTAINER": 1}, slow),
    case("one on AMD", "neighbour(12); step()", "neighbour", "most likely", {"SIM_AMD": 1}, slow),
    case("a small one", "neighbour(0); step(2000)", "activations", "micro-batch", marks=slow),
    case(
        "one beside a model that is too large anyway",
        f"neighbour(1 / 8); {MOVE}",
        "model",
        "2.0 GiB",
        TINY_GPU,
        marks=slow,
    ),
]


@pytest.mark.parametrize(("source", "reason", "words", "env"), CASES)
def test_the_remedy(train, small_gpu, source, reason, words, env):
    job = train(JOB + source, ranks=1, env=small_gpu | env, flags=["--observe"], check=False)
    found = snapshot(job.run_dir).diagnosis
    assert (found.cause, found.memory.reason) == ("gpu_oom", reason), found.advice
    assert words in found.advice and found.memory.split.weights_bytes is not None
    assert "probe failed" not in job.out()


def test_adams_state_that_does_not_fit_in_the_first_update_is_the_models(train, small_gpu):
    source = "model.large = nn.ParameterList(weights(1 / 64, device='cuda') for _ in range(4))\n"
    source += "optimizer = torch.optim.Adam(model.parameters())\n"
    source += "sum(each.sum() for each in model.large).backward(); optimizer.step()"
    job = train(JOB + source, ranks=1, env=small_gpu | {"SIM_MEMORY_GIB": 0.7}, check=False)
    found = snapshot(job.run_dir).diagnosis
    assert found.memory.reason == "model" and "FSDP" in found.advice
    assert found.memory.split.gradients_bytes == found.memory.split.weights_bytes - 64 == GIB // 16


@pytest.mark.parametrize("env", [{}, {"SIM_CONTAINER": 1}], ids=["host", "container"])
def test_the_jobs_own_ranks_on_gpu_0_are_no_neighbour(train, small_gpu, env):
    source = """
Path(f"ready{RANK}").touch()
while RANK or len(list(Path().glob("ready*"))) < 5:
    time.sleep(0.05)
step(1400)
"""
    job = train(JOB + source, ranks=5, gpus=1, env=small_gpu | env, flags=["--observe"], check=False)
    found = snapshot(job.run_dir).diagnosis
    assert (found.rank, found.memory.reason) == (0, "shared_gpu") and "set_device" in found.advice


def test_a_search_for_the_batch_size_is_no_failure(train, small_gpu):
    source = "length = 6400\nwhile error_of(step, length): length //= 2\nsteps(3, length)"
    found = snapshot(train(JOB + source, ranks=1, env=small_gpu).run_dir)
    assert (found.state, found.diagnosis, found.ranks[0].memory.requested_bytes) == ("finished", None, None)


@slow
@pytest.mark.parametrize("way", ["dmon run", "attach", "plain"])
def test_an_error_before_any_step_is_explained_however_the_job_is_started(tmp_path, small_gpu, gpus, way):
    source = f"""
        import torch
        {"import harness; harness.attach()" if way == "attach" else ""}
        print("step 0/9 loss 9.0")
        torch.nn.ParameterList(torch.nn.Parameter(torch.empty(2**23)) for _ in range(64)).cuda()
    """
    command = [sys.executable, *(["-m", "tui", "run", sys.executable] if way == "dmon run" else [])]
    job = run(
        tmp_path,
        write_script(tmp_path, source),
        command=command,
        env=gpus.env(1, **small_gpu | TINY_GPU),
        check=False,
    )
    found = snapshot(job.console if way == "plain" else job.run_dir).diagnosis.memory
    assert (found.reason, found.split.allocated_bytes) == ("model", 7 * GIB // 32)
    assert found.split.weights_bytes == (None if way == "plain" else 7 * GIB // 32)
