import pytest

from tests.parsers.reading import read

STEPS = "step 1/90 loss 2.0\nstep 2/90 loss 1.0\n"


@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        ("Training ended with exit code 9", "failed"),
        ("Training ended with exit code 0", "finished"),
        ("Job 4711 exited with status 2", "failed"),
        ("Training completed at 12:30:01 (exit code: 1)", "failed"),
        ("Script finished, return code -9", "failed"),
        ("Job finished with exit code 143", "stopped"),
        ("[main] Fine-tuning completed with an error", "failed"),
        ("ERROR - training crashed: no space left", "failed"),
        ("The run did not finish.", "failed"),
        ("WARNING: Training was interrupted", "stopped"),
        ("Training stopped by the user", "stopped"),
        ("Training finished with error rate 0.25", "finished"),
        ("Training failed, retrying in 5 s", None),
        ("Training step failed", None),
        ("Training failed to improve", None),
        ("Training interrupted: False", None),
        ("run failed: 0", None),
        ("disk check: script exited with code 1", None),
        ("Upload job failed", None),
        ("[eval] job 12 failed", None),
        ("If training failed, see the manual", None),
        ("Previous training interrupted at step 1", None),
        ('+ echo "Training failed"', None),
        ("sample: the training failed, and she left", None),
    ],
)
def test_a_line_states_how_the_job_ended(line, outcome):
    assert read(f"{STEPS}{line}\n").facts.get("outcome") == outcome


@pytest.mark.parametrize(
    ("lines", "outcome", "stating"),
    [
        (["Training crashed", "Training done"], "failed", 0),
        (["Training cancelled", "Wrote the model", "Training done"], "stopped", 0),
        (["Training done", "Job exited with code 1"], "failed", 1),
        (["Training done", "Job cancelled"], "finished", 0),
    ],
)
def test_the_line_that_counts_is_the_evidence(lines, outcome, stating):
    facts = read(STEPS + "\n".join(lines) + "\n").facts
    found = [facts[f"outcome{name}"] for name in ("", "_line", "_text", "_is_planned")]
    assert found == [outcome, 3 + stating, lines[stating], False]


def test_only_an_exit_that_was_asked_for_is_planned():
    assert read(STEPS + "[exiting program at iteration 2] datetime: x\n").facts["outcome_is_planned"]


@pytest.mark.parametrize("after", ["step 3/90 loss 0.5", "Resuming from last.pt"])
def test_a_failure_that_the_job_outlives_is_withdrawn(after):
    text = f"{STEPS}Training failed\n{after}\n"
    assert "outcome" not in read(text).facts
    assert read(text, cuts=range(1, len(text), 9)).comparable() == read(text).comparable()


def test_a_job_that_was_preempted_many_times_can_finish():
    text = "".join(f"step {step} loss 1.0\nJob preempted\n" for step in range(1, 9))
    assert read(f"{text}step 9 loss 1.0\nTraining done\n").facts["outcome"] == "finished"
    assert "outcome" not in read(f"{text}Training done\n").facts


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("Fold 1/2\nstep 5 loss 1.0\nTraining done", None),
        ("Trial 3 of 9\nstep 5 loss 1.0\nTraining done", "finished"),
        ("Fold 2/2\nstep 5 loss 1.0\nTraining done", "finished"),
        ("step 5 loss 1.0\nTraining time: 9.5s", None),
        ("step 5 loss 1.0\nSaving to out/final/model.pt\nTraining time: 9.5s", "finished"),
        ("epochs: 4\nEpoch 2 loss 2.0\nEpoch 3 loss 1.0\nBest metric: 0.5", "finished"),
        ("epochs: 4\nEpoch 2 loss 2.0\nBest metric: 0.5\nEpoch 3 loss 1.0\nBest metric: 0.5", None),
    ],
)
def test_a_hint_ends_the_job_only_where_nothing_is_left_to_do(text, outcome):
    assert read(text + "\n").facts.get("outcome") == outcome


@pytest.mark.parametrize("wrap", [" ", "\n" + " " * 60])
def test_richs_only_draw_follows_the_ending_and_counts_the_earlier_epochs(wrap):
    bar = f"Epoch 2/2 ━━━━━━━━ 9/9 0:00:01 • 0:00:00 9.00it/s v_num: 1{wrap}train_loss: 0.5\n"
    log = read(f"`Trainer.fit` stopped: `max_epochs=3` reached.\n{bar}")
    assert (log.facts["outcome"], log.get()) == ("finished", {27: 0.5})


def test_the_last_epoch_is_known_in_a_long_run():
    text = "".join(f"Epoch {e}/99 [{b}/2] loss 1.5\n" for e in range(1, 100) for b in (1, 2))
    assert read(f"{text}Done\n").facts["outcome"] == "finished"


def test_an_ending_before_the_first_step_is_about_something_else():
    assert "outcome" not in read("Training complete\nstep 10 loss 2.0\n").facts


def epoch_of_batches(title=""):
    return "".join(f"{title}batch {batch}/45 loss 1.5\n" for batch in (10, 20, 30, 40))


def test_the_last_epochs_result_ends_a_job_whose_last_batch_is_not_logged():
    epochs = [f"{epoch_of_batches()}Epoch {epoch}/3: accuracy 0.5\n" for epoch in (1, 2, 3)]
    assert read("".join(epochs)).facts["outcome"] == "finished"
    assert "outcome" not in read("".join(epochs[:2]) + epoch_of_batches()).facts


@pytest.mark.parametrize("titles", [(1, 2, 3), (0, 1, 2, 3)])
def test_the_last_epochs_title_is_not_its_result(titles):
    log = epoch_of_batches().join(f"Epoch {epoch}/3\n" for epoch in titles)
    assert "outcome" not in read(log).facts


@pytest.mark.parametrize(
    ("settings", "last", "outcome"),
    [
        ("max_epochs=2", "[2][6/6]", "finished"),
        ("plan, total: 2 epochs", "[2][6/6]", "finished"),
        ("max_epochs=2", "[2][3/6]", None),
        ("max_epochs=3", "[2][6/6]", None),
        ("epochs=9\nmax_epochs=2", "[2][6/6]", None),
        ("seed=2", "[2][6/6]", None),
    ],
)
def test_the_settings_tell_which_evaluation_is_the_last(settings, last, outcome):
    batches = epoch_of_batches("epoch 1 ") + epoch_of_batches("epoch 2 ")
    assert read(f"{settings}\n{batches}Epoch(val) {last} top1: 0.5\n").facts.get("outcome") == outcome


def test_a_line_that_comes_with_each_batch_is_no_epochs_result():
    lines = [f"epoch {e}/2 batch {b}/45 loss 1.5\nepoch {e}/2 top1 0.5\n" for e in (1, 2) for b in (20, 40)]
    assert "outcome" not in read("".join(lines)).facts


@pytest.mark.parametrize(("enabled", "outcome"), [(False, "finished"), (True, None)])
def test_the_epochs_of_a_disabled_section_do_not_put_off_the_end(enabled, outcome):
    settings = {"sampler": {"enabled": enabled, "num_epochs": 500}}
    assert read(f"{settings}\nepoch 0\n{STEPS}Training done\n").facts.get("outcome") == outcome
