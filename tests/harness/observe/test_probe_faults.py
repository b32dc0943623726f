"""A fault in a probe costs one warning and that probe, and never reaches the script."""

import pytest

from tests.harness.probes import BREAK, guarded_functions

TRAIN = """
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(Lm())
optimizer = torch.optim.AdamW(model.parameters(), 0.1)
loader = DataLoader(TEXT, 8, sampler=torch.utils.data.DistributedSampler(TEXT))
for text in loader:
    model(text[:, :-1], text[:, 1:]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
for text in loader:
    model.module(text[:, :-1], text[:, 1:])
torch.save(model.state_dict(), f"model{RANK}.pt")
report(model)
"""
FIELDS = {
    "loss": "loss",
    "token": "tokens",
    "wait": "wait_s",
    "gradient norm": "grad_norm",
    "learning rate": "lr",
}


@pytest.fixture(scope="module")
def unobserved():
    """Filled by the first test that needs it."""
    return []


@pytest.mark.parametrize(("probe", "function"), list(guarded_functions(on_gpu=False)))
def test_a_probe_that_raises_is_switched_off_alone(train, unobserved, probe, function):
    if not unobserved:
        unobserved.append(train(TRAIN, plain=True))
    # Some probes run on a thread. Without the exit probe, nothing writes the last records out.
    unfinished = {"process_exit": "not is_logged('checkpoint')"}
    unfinished |= dict.fromkeys(("heartbeat", "profile.sampling"), "not failed_probes")
    wait = f"while {unfinished.get(function.partition(':')[0], False)}: time.sleep(0.01)"
    wait += "\nlist(DataLoader(X, 48, num_workers=1))" * (probe == "worker profile")
    # This one runs only for a script that fails.
    wait += "\nharness.observe.recorder.current.on_failure(ValueError())" * function.endswith(
        "_log_unfinished"
    )
    source = f"{BREAK}break_probe({function!r})\nharness.attach(name='run'){TRAIN}{wait}"
    run = train(source, plain=True)

    run.assert_weights(unobserved[0], tolerance=0)
    warning = f"harness: warning: the {probe} probe failed, and is off from here on: KeyError: 'planted'"
    assert [line for line in run.out(1).splitlines() if line.startswith("harness:")] == [warning]
    if probe not in ("step", "log"):
        assert run.column("step") == [1, 2, 3]
        assert all(None not in run.column(field) for other, field in FIELDS.items() if other != probe)
    if probe in FIELDS and "install" not in function:
        assert run.column(FIELDS[probe]) == [None] * 3


def test_ranks_that_need_the_step_probe_for_averaging_stop_rather_than_train_apart(train):
    run = train(f"{BREAK}break_probe('loop:TrainingLoop._note_backward')\nfit(mlp(), [(X, Y)])", check=False)
    assert run.code == 2 and "averaging gradients and harness.resume depend on it" in run.output


def test_what_a_scripts_signal_handler_raises_inside_a_probe_reaches_the_script(train):
    source = """
        import signal
        from harness.patching import failed_probes, probe
        def handler(*_): raise TimeoutError
        signal.signal(signal.SIGUSR2, handler)
        try:
            probe("step")(signal.raise_signal)(signal.SIGUSR2)
        except TimeoutError:
            report(failed=failed_probes)
    """
    assert train(source, ranks=1).result() == {"failed": set()}


def test_a_data_set_whose_length_raises_is_trained_on(train):
    source = """
        class Endless(Stream):
            def __len__(self): raise NotImplementedError
        model, loader = mlp(), DataLoader(Endless(), 24)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in loader:
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    """
    run = train(source, ranks=1, flags=["--observe"])
    assert (run.column("step"), run.out()) == ([1, 2], "")
