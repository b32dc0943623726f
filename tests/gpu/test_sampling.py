"""`dmon profile` on a plain job whose host runs ahead of its GPU, and then waits for it."""

import pytest

from tests.dmon.stacks.hangs import arrived
from tests.dmon.stacks.planted import SCRIPT, true_profile

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("plant", "slow_rank"), [("kernel", None), ("kernel rank", 1)])
def test_a_wait_for_the_gpu_is_marked_and_is_no_ranks_own_work(train, plant, slow_rank):
    with train.started(SCRIPT, plain=True, env={"PLANT": plant, "DEVICE": "cuda"}) as run:
        run.until(lambda: arrived(run.folder, 2))
        profile = true_profile(run.folder, ["read_loss", "poll_server"], "--pid", run.warm.pid, "--rank", 0)
    waits = {line["function"]: line["wait"] for line in profile["lines"]}
    assert (waits["read_loss"], waits["poll_server"]) == ("gpu", None)
    assert (profile["difference"] or {}).get("rank") == slow_rank
