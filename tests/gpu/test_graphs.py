"""CUDA graphs: a capture is never broken, and each replay is logged as the eager step would be."""

import pytest

SETUP = """
import harness
model = mlp().cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
x, y = X[:4].cuda(), Y[:4].cuda()
def backward():
    loss = F.mse_loss(model(x), y) / PASSES
    loss.backward()
    return loss
def update():
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
def graphed(*functions):
    def run():
        return [function() for function in functions]
    if not CAPTURES:
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
        harness.log(in_capture=x.sum())
        # Time for the observer's threads to do all that they do while the GPU is quiet.
        time.sleep(CAPTURE_S)
    return graph.replay
side = torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    for _ in range(3):
        for _ in range(PASSES):
            backward()
        update()
torch.cuda.current_stream().wait_stream(side)
"""
TRAIN = """
for number, (inputs, targets) in enumerate(DataLoader(DATA, 4), 1):
    x.copy_(inputs), y.copy_(targets)
    first()
    if number % PASSES == 0:
        second()
report(model.cpu())
"""
LAYOUTS = {
    "whole step": (1, "first, second = graphed(backward, update), lambda: None"),
    "eager update": (2, "first, second = graphed(backward), update"),
    "two graphs": (2, "first, second = graphed(backward), graphed(update)"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_replays_are_logged_as_the_eager_steps_are(train, layout):
    passes, line = LAYOUTS[layout]
    capture_s = 1.5 if layout == "whole step" else 0.2
    eager, graphed = (
        train(f"PASSES, CAPTURES, CAPTURE_S = {passes}, {captures}, {capture_s}{SETUP}{line}{TRAIN}", ranks=1)
        for captures in (False, True)
    )
    graphed.assert_weights(eager)
    assert graphed.column("step") == list(range(1, 4 + 12 // passes)) and "warning" not in graphed.out()
    for field in ("loss", "lr", "samples", "grad_norm"):
        assert graphed.column(field)[3:] == pytest.approx(eager.column(field)[3:]), field


def test_replays_that_do_not_train_are_progress(train):
    source = """
        from harness.observe import heartbeat
        heartbeat.TICK_S = heartbeat.BEAT_S = 0.1
        x, graph = X.cuda(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            x.add_(1)
        while True:
            graph.replay()
            torch.cuda.synchronize()
            time.sleep(0.01)
    """
    with train.started(source, ranks=1) as run:
        run.until(lambda: sum(beat["moving"] for beat in run.records(0, "beat")) > 5)
    assert not run.records(0, "step")
