"""Each rank has a GPU of its own, however the script names it."""

import json
from types import SimpleNamespace

import pytest

from harness.parallel import guesses
from tests.harness.jobs import write_script

# Not toy.py, which reads RANK and so would make every script one that knows of ranks.
PREAMBLE = """
import io, json, os, torch
from torch import nn
from tests.gpu.device import *
def uuid(device): return str(torch.cuda.get_device_properties(device).uuid)
def tell(**values): print("told", json.dumps(values))
def fit(model, device, net=None, each_step=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        (net or model)(torch.randn(2, 4, device="cpu").to(device)).sum().backward()
        optimizer.step()
        each_step()
    weight = next(model.parameters())
    tell(gpu=uuid(weight.device), contexts=[uuid(index) for index in contexts()], weights=weight.tolist())
"""
KNOWS_RANKS = "os.environ.get('RANK')\n"
NAMES = {
    "cuda": "device = 'cuda' if torch.cuda.is_available() else 'cpu'",
    "cuda:0": "device = torch.device('cuda:0')",
    "an integer": "device = 0",
    "set_device": "torch.cuda.set_device(0); device = 'cuda'",
    "set_default_device": "torch.set_default_device('cuda:0'); device = torch.ones(1).device",
}
ONLY_FOR_ONE_GPU = {
    "cuda:1": "device = 'cuda:1'",
    "set_device(1)": "torch.cuda.set_device(1); device = 'cuda'",
    "one visible GPU": "os.environ['CUDA_VISIBLE_DEVICES'] = '0'; device = 'cuda:0'",
}
FIT = "\nfit(nn.Linear(4, 1).to(device), device)"


@pytest.fixture
def train(train):
    train.preamble = PREAMBLE
    return train


def told(run):
    return [json.loads(run.out(rank).partition("told")[2].splitlines()[0]) for rank in range(run.ranks)]


def assert_a_gpu_each(run):
    first, second = told(run)
    assert first["gpu"] != second["gpu"] and first["weights"] == second["weights"]
    assert [each["contexts"] for each in (first, second)] == [[first["gpu"]], [second["gpu"]]]
    assert "gloo" not in run.output


@pytest.mark.parametrize("name", NAMES | ONLY_FOR_ONE_GPU)
def test_a_one_gpu_script_trains_however_it_names_its_gpu(train, name):
    assert_a_gpu_each(train((NAMES | ONLY_FOR_ONE_GPU)[name] + FIT))


@pytest.mark.parametrize("name", NAMES)
def test_so_does_one_that_knows_its_rank_and_names_the_first_gpu(train, name):
    assert_a_gpu_each(train(KNOWS_RANKS + NAMES[name] + FIT))


@pytest.mark.parametrize("name", ONLY_FOR_ONE_GPU)
def test_one_that_knows_its_rank_and_puts_all_ranks_on_one_gpu_is_stopped(train, name):
    run = train(KNOWS_RANKS + ONLY_FOR_ONE_GPU[name] + FIT, check=False)
    assert run.code == 2 and "on the same GPU" in run.output and 'Name the device "cuda"' in run.output


@pytest.mark.parametrize("opening", ["", KNOWS_RANKS], ids=["one GPU", "knows its rank"])
def test_the_first_gpu_is_the_ranks_own_in_any_thread_and_at_any_step(train, opening):
    source = """
go, early = threading.Event(), []
before_cuda = threading.Thread(target=lambda: go.wait() and early.append(torch.ones(1).cuda()))
before_cuda.start()
model, checked = nn.Linear(4, 1).cuda(), []
go.set(), before_cuda.join()
def look():
    if len(checked) < 2:
        return checked.append(None)
    torch.save(torch.ones(1), file := io.BytesIO())
    made = [*early, torch.ones(1).to("cuda:0"), torch.ones(1).cuda(0), torch.ones(1, device=0)]
    made += [in_thread(lambda: torch.ones(1).cuda()), in_thread(lambda: torch.ones(1, device="cuda:0"))]
    made += [torch.load(io.BytesIO(file.getvalue()), map_location="cuda:0")]
    made += [torch.cuda.Stream(0), torch.cuda.current_stream(0), in_thread(torch.cuda.Stream)]
    made += [torch.rand(1, device="cuda:0", generator=torch.Generator("cuda:0"))]
    with torch.cuda.device(0):
        made.append(torch.ones(1, device="cuda"))
    assert [each.device for each in made] == [model.weight.device] * 12, made
    torch.cuda.synchronize(0)
    assert torch.cuda.memory_allocated(0) >= model.weight.nbytes
fit(model, "cuda", each_step=look)
"""
    assert_a_gpu_each(train(opening + source))


def test_the_variable_may_be_set_before_torch_is_imported_and_a_list_that_suffices_is_kept(train, gpus):
    gpus.need_simulator("GPUs with known UUIDs")
    train.preamble = "import os, sys; os.environ['CUDA_VISIBLE_DEVICES'] = sys.argv[1]" + PREAMBLE
    source = "device = 'cuda'" + FIT
    chosen, too_few = train(source, "2,1", gpus=3), train(source, "2", gpus=3)
    assert [each["gpu"][:8] for each in told(chosen)] == ["00000003", "00000002"]
    assert [each["gpu"][:8] for each in told(too_few)] == ["00000001", "00000002"]
    assert "too few GPUs" not in chosen.output and too_few.output.count("too few GPUs") == 1


@pytest.mark.parametrize("variable", ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"])
def test_on_amd_both_lists_are_followed(train, variable):
    env, source = {"SIM_AMD": 1, variable: "2,1"}, "device = 'cuda:0'" + FIT
    run = train(source, gpus=3, env=env)
    assert_a_gpu_each(run)
    expected = told(train("tell(gpus=[uuid(0), uuid(1)])", gpus=3, env=env, ranks=1, plain=True))[0]["gpus"]
    assert [each["gpu"] for each in told(run)] == expected
    narrowed = train(f"os.environ[{variable!r}] = '0'; " + source, gpus=3, env=env)
    assert [each["gpu"] for each in told(narrowed)] == expected


@pytest.mark.parametrize("opening", ["", KNOWS_RANKS], ids=["one GPU", "knows its rank"])
def test_no_rank_compiles_twice(train, opening):
    source = """
graphs, model = [], nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).cuda()
@torch.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
def net(x): return model(x + torch.ones(4, device=x.device) + torch.ones(4).to(f"cuda:{1 - 1}"))
fit(model, "cuda", net)
assert len(graphs) == 1
"""
    assert_a_gpu_each(train(opening + source))


def test_calls_are_left_alone_after_a_first_step_that_shows_no_need_to_map_the_first_gpu(train):
    run = train(KNOWS_RANKS + "device = 'cuda'" + FIT + "; assert not torch._C._len_torch_function_stack()")
    assert_a_gpu_each(run)


def test_data_parallel_stays_on_the_ranks_gpu(train):
    source = """
wrapper = nn.DataParallel(nn.Linear(4, 1), device_ids=[0, 1]).cuda()
assert wrapper.device_ids == [wrapper.module.weight.device.index]
fit(wrapper.module, "cuda")
"""
    assert_a_gpu_each(train(source))
    assert_a_gpu_each(train(KNOWS_RANKS + source))


OPENS = "torch.distributed.init_process_group('nccl')\n"
PICKS = "local = int(os.environ['LOCAL_RANK']); torch.cuda.set_device(local)\n"


@pytest.mark.parametrize("start", [OPENS + PICKS, PICKS + OPENS], ids=["group first", "device first"])
def test_a_distributed_script_sees_its_gpus_as_without_the_harness(train, start):
    source = f"""
order = [uuid(index) for index in range(torch.cuda.device_count())] if {start.startswith(PICKS)} else None
{start}
torch.distributed.all_reduce(total := torch.ones(1).to(local))
seen = [order, os.environ.get("CUDA_VISIBLE_DEVICES"), uuid(total.device), total.item(), contexts()]
tell(seen=seen, first=torch.ones(1).to("cuda:0").device.index, mode=torch._C._len_torch_function_stack())
"""
    assert told(train(source)) == told(train(source, plain=True))


@pytest.mark.slow
def test_a_framework_sees_the_gpus_as_without_the_harness(train):
    pytest.importorskip("accelerate")
    source = """
torch.cuda.is_available()
from accelerate import Accelerator
device = Accelerator().device
tell(seen=[str(device), uuid(device), contexts(), os.environ.get("CUDA_VISIBLE_DEVICES")])
"""
    assert told(train(source)) == told(train(source, plain=True))


def test_a_package_that_opens_a_group_after_the_gpus_were_reordered_is_stopped(train, tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    write_script(packages, "import torch\ndef start(): " + OPENS, "engine.py")
    source = f"import sys; sys.path.append({str(packages)!r}); import engine\n"
    first, second = told(train(source + "engine.start(); tell(gpu=uuid('cuda:0'))"))
    assert first == second
    run = train(source + "torch.cuda.is_available(); engine.start()", check=False)
    assert run.code == 2 and "Pass --script-kind distributed" in run.output


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("model.cuda()  # torch.distributed, LOCAL_RANK", True),
        ("lora_rank = 8; loss.backward()", True),
        ("from installed import main; main()", False),
        ("model.to(f'cuda:{os.environ[\"SLURM_LOCALID\"]}')", False),
        ("model.cuda(int(os.environ['OMPI_COMM_WORLD_LOCAL_RANK']))", False),
        ("model.cuda(args.local_rank)", False),
        ("from accelerate import Accelerator; loss.backward()", False),
        ("import lightning.pytorch; torch.cuda.is_available()", False),
        ("from transformers import Seq2SeqTrainer; torch.cuda.is_available()", False),
        ("torch.cuda.is_available(); from tools import setup", False),
    ],
)
def test_which_scripts_are_taken_for_one_gpu_scripts(tmp_path, source, expected):
    (tmp_path / "tools").mkdir()
    write_script(tmp_path, "from . import ranks", "tools/setup.py")
    write_script(tmp_path, "import torch.distributed as dist", "tools/ranks.py")
    script = str(write_script(tmp_path, source))
    config = SimpleNamespace(is_module=False, script_kind=None)
    assert guesses.Source(config, [script]).is_for_one_gpu() == expected


def test_a_model_on_two_gpus_is_stopped(train):
    source = """
model = nn.Sequential(nn.Linear(4, 4).to(0), nn.Linear(4, 1).to(1))
fit(model, 0, lambda x: model[1](model[0](x).to(1)))
"""
    run = train(source, check=False)
    assert run.code == 2 and "spreads its model over 2 GPUs" in run.output and "--nproc 1" in run.output


def test_tensors_on_a_second_gpu_get_a_warning(train):
    run = train("table = torch.ones(4, device='cuda:1'); device = 'cuda:0'" + FIT)
    assert run.output.count("also keeps tensors on cuda:1") == 1


def test_more_ranks_than_gpus_share_them_over_gloo_and_say_so_once(train):
    run = train("device = 'cuda:0'" + FIT, gpus=1)
    first, second = told(run)
    assert first == second
    assert run.output.count("using gloo") == 1 and "2 ranks" in run.output and "share 1 GPU" in run.output


def test_a_checkpoint_holds_the_random_state_of_the_models_gpu_and_touches_no_other(train, tmp_path):
    source = """
import harness
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)).to("cuda:1")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in harness.resume(model=model, optimizer=optimizer, every=2).steps(int(os.environ["STEPS"])):
    optimizer.zero_grad()
    model(torch.randn(2, 4, device="cuda:1")).square().mean().backward()
    optimizer.step()
tell(contexts=contexts(), weights=model[0].weight.tolist())
"""
    options = {"flags": ["--seed", 1]}
    whole = told(train(source, env={"STEPS": 6}, **options))
    train(source, env={"STEPS": 3}, folder=tmp_path / "resumed", **options)
    resumed = train(source, env={"STEPS": 6}, folder=tmp_path / "resumed", **options)
    assert "resuming from step 2" in resumed.output
    assert told(resumed) == whole and whole[0]["contexts"] == whole[1]["contexts"] == [1]
