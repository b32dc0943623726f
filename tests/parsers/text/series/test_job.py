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
