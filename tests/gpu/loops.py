"""One training loop, in each of the four ways of communicating. Its settings come from variables."""

MODES = ["harness", "ddp", "by_hand", "fsdp2"]
FAULT_STEP = 8
TOKENS = 4 * 9
LOOP = f"""
import torch.distributed as dist
setting = os.environ.get
MODE, EVERY, STEPS = setting("MODE"), int(setting("EVERY", 1)), int(setting("STEPS", 1000))
FAULT = setting("FAULT") if RANK == 1 else None
work_s = float(setting("WORK_S", 0)) + (float(setting("LAG_S", 0)) if RANK == 1 else 0)
device = torch.device(setting("DEVICE", "cuda"))
work = kernel if device.type == "cuda" else time.sleep
ends = []
def note_end():
    is_gpu = device.type == "cuda"
    ends.append(torch.cuda.current_stream().record_event(torch.cuda.Event(True)) if is_gpu else time.time())
if MODE != "harness":
    if device.type == "cuda":
        torch.cuda.set_device(RANK)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

def load_shard(): time.sleep(600)
def log_histograms(): time.sleep(600)
def save_alone(): dist.barrier()
def collate(rows):
    time.sleep(float(setting("LATE_DATA_S" if RANK == 1 else "DATA_S", 0)))
    if FAULT == "data" and step == {FAULT_STEP} - 1:
        load_shard()
    return torch.stack(rows)

class Layer(nn.Linear):
    def forward(self, x):
        work(600 if FAULT == "kernel" and step == {FAULT_STEP} else work_s / 2)
        return super().forward(x)

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(11, 8), Layer(8, 8), Layer(8, 12)).to(device)
if MODE == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
if MODE == "fsdp2":
    from torch.distributed.fsdp import fully_shard
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (model[1], model[2], model):
        fully_shard(module, mesh=mesh)
optimizer = getattr(torch.optim, setting("OPTIMIZER", "SGD"))(model.parameters(), 0.1)
loader = DataLoader(TEXT.repeat(300, 1), 4, collate_fn=collate, pin_memory=device.type == "cuda")
step = -1
for step, text in enumerate(loader):
    text = text.to(device, non_blocking=True)
    loss = F.cross_entropy(model(text).flatten(0, 1), text.flatten())
    optimizer.zero_grad()
    loss.backward()
    if FAULT == "after_backward" and step == {FAULT_STEP}:
        log_histograms()
    for parameter in model.parameters() if MODE == "by_hand" else ():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    note_end()
    if FAULT == "barrier" and step == {FAULT_STEP}:
        save_alone()
    if FAULT == "stop" and step == {FAULT_STEP}:
        time.sleep(1)
        os.kill(os.getpid(), __import__("signal").SIGSTOP)
    if step % EVERY == 0:
        loss.item()
    if step + 1 == STEPS:
        break
loss.item()
if device.type == "cuda":
    torch.cuda.synchronize()
    ends = [ends[0].elapsed_time(end) / 1000 for end in ends]
report(step_s=np.diff(ends).tolist())
"""

# Two eager steps, and a graph that is ready to capture `step`.
BEFORE_CAPTURE = """
model, x = mlp().cuda(), X.cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step():
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
with torch.cuda.stream(torch.cuda.Stream()):
    torch.cuda.synchronize()
    step(), step()
graph = torch.cuda.CUDAGraph()
"""
