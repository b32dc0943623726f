import pytest

from tests.parsers.reading import read


def test_a_total_from_start_up_counts_until_the_steps_pass_it():
    assert read("max_steps: 1,000\nstep 1 loss 2.0\n").facts["total_steps"] == 1000
    assert (
        "total_steps"
        not in read("max_steps: 2\n" + "".join(f"step {s} loss 2.0\n" for s in range(1, 5))).facts
    )


def test_a_run_is_finished_only_if_no_training_follows_the_announcement():
    done = "step 1 loss 2.0\nTraining complete\n"
    assert read(done).facts["outcome"] == "finished"
    assert "outcome" not in read(done + "step 2 loss 1.0\n").facts


STEPS = "step 1 loss 2.0\nstep 2 loss 1.0\n"


@pytest.mark.parametrize(
    "line",
    [
        "INFO 2030-01-02 03:04:05 main.py:9 End of training",
        "[rank 0] Model training completed successfully in 12.5 min",
        "=== Fine-tuning finished ===",
        "2030-01-02 03:04:05 | INFO | done training in 81.5 seconds",
        "Training time 0:12:30",
        "All done.",
    ],
)
def test_a_closing_line_ends_the_run_and_is_no_reading(line):
    log = read(f"{STEPS}{line}\n")
    assert (log.facts["outcome"], list(log.series)) == ("finished", [(0, "loss")])


@pytest.mark.parametrize(
    "line",
    [
        "sample: and so the training completed",
        "completion: Training complete!",
        "She was glad that her training finished early",
        "Finished training epoch 3",
        "Epoch 3: training done",
        "Saving the model... done",
        "Writing results\nDone.",
        "Total training time so far: 0:10:00",
    ],
)
def test_a_line_about_something_else_does_not_end_the_run(line):
    assert "outcome" not in read(f"{STEPS}{line}\n").facts


def test_a_bare_closing_word_far_from_the_total_ends_nothing():
    assert "outcome" not in read("step 2/90 loss 1.0\nDone\n").facts


def test_a_planned_exit_is_a_stop_and_not_the_finish():
    assert read(STEPS + "[exiting program after 9.5 minutes] datetime: x\n").facts["outcome"] == "stopped"


@pytest.mark.parametrize(
    ("text", "doubtful"),
    [
        ("Epoch 0 iter 20/20 loss 1.0", True),
        ("Epoch 1\n[20/20] loss 1.0\nbatch 20/20 loss 1.0", True),
        ("batch 20/20 loss 1.0", True),
        ("epochs: 3\n[20/20] loss 1.0", True),
        ("num_epochs: 3\nstep 20/20 loss 1.0", True),
        ("Fold 1/2\nEpoch 3/3 loss 1.0", True),
        ("Fold 1\nEpoch 3/3 loss 1.0", True),
        ("Fold 1/2\nEpoch 3/3 loss 1.0\nFold 2/2", True),
        ("Fold 1/2\nEpoch 3/3 loss 1.0\nFold 2/2\nEpoch 1/3 loss 2.0", False),
        ("Fold 0/2 Epoch 3/3 loss 1.0\nFold 1/2 Epoch 1/3 loss 2.0", False),
        ("step 20/20 loss 1.0", False),
        ("Epoch 1/1 iter 20/20 loss 1.0", False),
        ("num_epochs: 1\nEpoch 0 iter 20/20 loss 1.0", False),
        ("max_steps: 20\nEpoch 0 iter 20/20 loss 1.0", False),
        ("Epoch 0 iter 10/20 loss 1.0\nEpoch 1 iter 20/20 loss 1.0", False),
    ],
)
def test_a_total_that_may_be_one_epochs_is_marked(text, doubtful):
    assert read(text + "\n").facts.get("total_is_doubtful", True) is doubtful


@pytest.mark.parametrize(
    "line", ["tokens = batch * world_size: 64", "We note that a world size 64 is not in use"]
)
def test_a_formula_or_a_sentence_states_no_world_size(line):
    assert read(f"world size: 4\n{line}\n{STEPS}").facts["world_size"] == 4


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("Epoch 1/5 loss 2.0\nTraining finished", None),
        ("Epoch 3/5 loss 2.0\nTraining finished", "finished"),
        ("Epoch 3 loss 2.0\nTraining finished, starting validation", None),
        ("Epoch 3 loss 2.0\nDone", None),
        ("Epoch 5/5 loss 2.0\nDone", "finished"),
    ],
)
def test_a_closing_line_may_end_only_an_epoch(text, outcome):
    assert read(text + "\n").facts.get("outcome") == outcome


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (f"world size: 16\n  world_size ..... 4\n{STEPS}", 16),
        (f"world_size=1\nworld size: 16\n{STEPS}", 16),
        (f"world_size=16\nHello from rank 0 of 4\n{STEPS}", 4),
        (f"world size: 16\n{STEPS}world size: 8\n", 8),
        (f"torchrun --nnodes=3 --nproc-per-node 4 go.py\n{STEPS}", 12),
        (f"num_gpus_per_node: 8\nnum_nodes: 2\n{STEPS}", 16),
        (f"world size: 2\nnum_gpus_per_node: 8\nnum_nodes: 2\n{STEPS}", 2),
        (f"torchrun --nnodes=1:3 --nproc_per_node=4 go.py\n{STEPS}", None),
        (f"nnodes: 1\nnnodes: 2\nn_gpus_per_node: 8\n{STEPS}", None),
    ],
)
def test_the_world_size_is_the_whole_jobs(text, size):
    assert read(text).facts.get("world_size") == size


def test_the_same_local_rank_on_two_nodes_is_two_ranks():
    tags = {"gpu-a1:0": 1.5, "gpu-a1:1": 2.5, "gpu-a2:0": 3.5, "gpu-a2:1": 4.5}
    log = read("".join(f"[{tag}]:step {s} loss {x}\n" for s in range(1, 30) for tag, x in tags.items()))
    assert [set(log.get(rank=rank).values()) for rank in log.ranks()] == [{1.5}, {2.5}, {3.5}, {4.5}]
    assert (log.hosts[1], log.hosts[2], len(log.notices)) == ("gpu-a1", "gpu-a2", 1)


def test_a_bar_as_long_as_the_stated_total_is_the_whole_jobs():
    log = read("max_steps: 8\nEpoch 0:  25%|##  | 2/8 [00:02<00:06, loss=2.5]\n")
    assert (log.facts["total_steps"], log.facts["total_is_doubtful"]) == (8, False)


def test_a_derived_world_size_is_withdrawn_while_the_log_grows():
    first = f"nnodes=2 nproc_per_node=4\n{STEPS}"
    assert "world_size" not in read(first + "nnodes=3\n", cuts=[len(first)]).facts


@pytest.mark.parametrize(
    ("line", "size"),
    [
        ("Rank 1: Completed store-based barrier for key:k:1 with 6 nodes.", 6),
        ("device mesh with parallelism: pp=3, dp_replicate=1, dp_shard=2, cp=1, tp=2, ep=2", 12),
        ("Building 2-D device mesh with ['pp', 'tp'], [3, 2]", 6),
        ("Training on 48 GPUs.", 48),
        ("Training on 4 GPUs.", None),
        ("Using 48 GPUs would be faster", None),
        ("world_size=24\nTraining on 48 GPUs.", 24),
    ],
)
def test_other_lines_that_give_the_world_size(line, size):
    assert read(f"{line}\nstep 1 loss 2.0\n").facts.get("world_size") == size
