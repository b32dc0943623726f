import pytest
import torch

from tests.harness import forked


@pytest.fixture(scope="session")
def warm_process():
    with forked.warm_process(CUDA_VISIBLE_DEVICES="") as process:
        yield process


@pytest.fixture
def train(warm_process, tmp_path):
    return forked.Trainer(warm_process, tmp_path)


@pytest.fixture
def compare(train):
    """Ranks at batch 4 must train the model, and log the losses, of one process at the global batch."""

    def compare(source, ranks=2, split=None):
        alone = train(source, split or 4 * ranks, ranks=1, plain=True)
        together = train(source, split or 4, ranks=ranks, flags=["--split-batch"] if split else [])
        together.assert_weights(alone)
        if (losses := alone.result().get("losses")) is not None:
            logged = torch.tensor([together.column("loss", rank) for rank in range(ranks)])
            assert logged.mean(dim=0).tolist() == pytest.approx(losses, rel=1e-4)
            assert together.column("step") == list(range(1, len(losses) + 1))
        return together

    return compare
