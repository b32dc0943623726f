"""`python -m harness` follows the ranks that a script starts itself."""

import pytest

from harness.launch.own_ranks import always_spawns
from tests.harness.followed import STEPS, TRAIN, assert_finished, runs
from tests.harness.jobs import run, write_script


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_they_take_the_run_over(tmp_path, method):
    job = run(tmp_path, "--name", "gpt", write_script(tmp_path, TRAIN), method)
    assert assert_finished(job)["name"] == "gpt"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "flags", "rank", "words"),
    [
        ({"AT_STEP_3": "if rank == 1: {}['label']"}, [], 1, "KeyError"),
        ({"AT_STEP_3": "if rank == 1: time.sleep(999)"}, ["--hang-timeout", 15], 1, "train.py"),
        ({"AFTER": "torch.load('best.pt')"}, [], 0, "at train.py:"),
    ],
    ids=["a rank fails", "a rank hangs", "their parent fails"],
)
def test_a_failure_is_that_of_the_process_which_had_it(tmp_path, env, flags, rank, words):
    job = run(tmp_path, *flags, write_script(tmp_path, TRAIN), "fork", env=env, check=False)
    (found,) = runs(tmp_path)
    assert (job.code != 0, found["state"], found["diagnosis"]["rank"]) == (True, "failed", rank)
    assert words in found["diagnosis"]["message"]


@pytest.mark.slow
def test_a_script_that_has_trained_keeps_its_run(tmp_path):
    after = "os.system(f'AFTER= {sys.executable} {__file__} fork')"
    run(tmp_path, "--name", "gpt", write_script(tmp_path, TRAIN), env={"AFTER": after})
    found = {each["name"]: (each["state"], each["world_size"], each["step"]) for each in runs(tmp_path)}
    assert found == {"gpt": ("finished", 1, STEPS), "gpt-child": ("finished", 2, STEPS)}


@pytest.mark.parametrize(
    ("source", "spawns"),
    [
        ("if __name__ == '__main__':\n    mp.spawn(work, nprocs=8)", True),
        ("def main():\n    torch.multiprocessing.start_processes(work)", True),
        ("if args.distributed:\n    mp.spawn(work, nprocs=8)", False),
        ("seeds = sequence.spawn(8)", False),
    ],
)
def test_one_process_is_the_default_for_a_script_that_always_spawns(tmp_path, source, spawns):
    assert always_spawns(str(write_script(tmp_path, source))) == spawns
