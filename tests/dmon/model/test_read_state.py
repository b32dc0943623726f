import time

from dmon import catalog
from dmon.follow import CHUNK_BYTES
from dmon.model.run import ReadState
from tests.commands import steps_text


def test_a_run_passes_through_its_states_as_its_file_grows(tmp_path):
    log = tmp_path / "train.log"
    log.write_text("Loading the data set\n")
    query = catalog.Query((log,))
    run = catalog.open_run(catalog.find(query).runs[0], query, "follow").run
    assert run.state is ReadState.UNDECIDED
    run.refresh(time.time())
    assert run.state is ReadState.NO_TRAINING

    with log.open("a") as file:
        file.write(steps_text(1, CHUNK_BYTES // 8))
    while not run.has_training:
        run.logs[0].poll(time.time(), 0)
    assert run.state is ReadState.LOADING
    run.refresh(time.time() + 1)
    assert run.state is ReadState.UP_TO_DATE
