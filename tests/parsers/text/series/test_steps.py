"""The x axis, through epochs, bars, repeats and resumes."""

from tests.parsers.reading import read


def steps(first, last, loss=2.0, prefix=""):
    return "".join(f"{prefix}step {step} loss {loss}\n" for step in range(first, last + 1))


def bar(count, total, postfix="", title="", rate="2.00s/it"):
    return f"\r{title}{100 * count // total:3}%|██  | {count}/{total} [00:01<00:02, {rate}{postfix}]"


def test_a_counter_that_restarts_each_epoch_keeps_rising():
    log = read("".join(f"Epoch {e}/3 batch {b}/20 loss {e}.5\n" for e in (1, 2) for b in (10, 20)))
    assert (log.get(), log.facts["total_steps"], log.attempts) == (
        {10: 1.5, 20: 1.5, 30: 2.5, 40: 2.5},
        60,
        1,
    )


def test_the_epoch_may_stand_on_a_line_of_its_own():
    log = read(
        "".join(f"Epoch {e}\n" + steps(0, 2, e) for e in (1.0, 2.0))
        .replace("Epoch 1.0", "Epoch 1")
        .replace("Epoch 2.0", "Epoch 2")
    )
    assert (list(log.get().values()), log.attempts) == ([1, 1, 1, 2, 2, 2], 1)


def test_one_epochs_length_is_not_the_jobs_total():
    assert (
        "total_steps"
        not in read("".join(f"epoch {e} step {s}/2 loss 1.0\n" for e in (0, 1) for s in (1, 2))).facts
    )


def test_a_resume_replaces_the_readings_from_its_first_step_on():
    log = read(steps(1, 9) + "Resuming from checkpoint 4\n" + steps(5, 7, 1.0))
    assert (log.get(), log.attempts) == ({1: 2, 2: 2, 3: 2, 4: 2, 5: 1, 6: 1, 7: 1}, 2)


def test_a_resume_within_an_epoch_replays_that_epochs_steps():
    def lines(pairs, loss):
        return "".join(f"Epoch {e} [{b}/4] loss {loss}\n" for e, b in pairs)

    first = [(e, b) for e in (1, 2) for b in (1, 2, 3, 4)][:7]
    log = read(lines(first, 2.0) + "Resumed from last.pt\n" + lines([(2, 2), (2, 3), (2, 4), (3, 1)], 1.0))
    assert (list(log.get().values()), log.attempts) == ([2] * 5 + [1] * 4, 2)


def test_all_ranks_going_back_is_one_new_attempt():
    attempt = "".join(f"[rank {rank}] step {step} loss 2.0\n" for step in range(1, 9) for rank in (0, 1, 2))
    assert read(attempt * 2).attempts == 2


def test_unlabelled_processes_give_one_point_a_step_even_out_of_order():
    log = read("".join(f"step {step} loss 2.0\n" for step in (1, 1, 2, 3, 2, 4, 5, 3, 4, 5)))
    assert (list(log.get()), log.attempts) == ([1, 2, 3, 4, 5], 1)


def test_the_last_draw_of_a_bar_is_kept_and_a_stale_evaluation_counts_once():
    draws = [(0, 1, "9.0"), (0, 1, "4.0"), (0, 2, "4.0"), (0, 2, "3.0"), (0, 2, "3.0, val_loss=3.5")]
    draws += [
        (e, n, f"{loss}, val_loss=3.5") for e, n, loss in ((0, 0, 3.0), (1, 0, 3.0), (1, 1, 2.0), (1, 2, 1.0))
    ]
    log = read("".join(bar(n, 2, f", v_num=0, loss={rest}", f"Epoch {e}: ") for e, n, rest in draws))
    assert (log.get(), log.get("eval_loss")) == ({1: 4, 2: 3, 3: 2, 4: 1}, {2: 3.5})


def test_reads_a_bar_redrawn_with_backspaces():
    text = "".join(
        f"Epoch {e}/2\n" + "\b\b\b".join(f"{n}/2 [==>....] - ETA: 1s - loss: {e}.{n}" for n in (1, 2)) + "\n"
        for e in (1, 2)
    )
    assert read(text).get() == {1: 1.1, 2: 1.2, 3: 2.1, 4: 2.2}


def trainer_dict(loss):
    return f"{{'loss': {loss}, 'learning_rate': 1e-05, 'epoch': 0.1}}\n"


WIPE = "\r      \r"


def test_a_trainers_dict_takes_the_step_of_the_redraw_after_it():
    fast = {"total": 6, "rate": "40.00it/s"}
    text = "".join(
        bar(step - 1, **fast) + WIPE + trainer_dict(1 / step) + bar(step, **fast) for step in (2, 4)
    )
    log = read(text)
    assert (log.get(), log.facts["total_steps"]) == ({2: 0.5, 4: 0.25}, 6)


def test_a_trainers_buffered_dicts_are_matched_with_its_redraws():
    bars = "".join(bar(step, 40) + WIPE + bar(step, 40) for step in (10, 20, 30))
    assert read(bars + "\n" + "".join(map(trainer_dict, (3.0, 2.0, 1.0)))).get() == {10: 3, 20: 2, 30: 1}


def test_a_trainers_closing_average_is_no_reading():
    log = read(
        trainer_dict(3.0) + trainer_dict(2.0) + "{'train_runtime': 5.0, 'train_loss': 2.5, 'epoch': 1.0}\n"
    )
    assert (log.get(), log.facts["step_unit"], log.facts["outcome"]) == ({1: 3, 2: 2}, "reading", "finished")


def test_a_step_that_restarts_while_the_loss_carries_on_is_the_next_epoch():
    def passes(*losses):
        return read("".join(f"step {n % 8 + 1} loss {loss}\n" for n, loss in enumerate(losses)))

    falling = [3 - n / 8 for n in range(16)]
    assert (len(passes(*falling).get()), passes(*falling).attempts) == (16, 1)
    assert (len(passes(*falling[:8] * 2).get()), passes(*falling[:8] * 2).attempts) == (8, 2)


def test_unmarked_ranks_that_flush_in_blocks_are_one_attempt():
    log = read(steps(1, 400) * 3 + steps(401, 800) * 3)
    assert (len(log.get()), log.attempts) == (800, 1)


def test_blocks_that_open_with_start_up_lines_are_known_once_they_go_on():
    hello = "world size: 2\n"
    first_blocks = hello + steps(1, 400) + hello + steps(1, 390)
    assert read(first_blocks).attempts == 2
    log = read(first_blocks + steps(401, 800) + steps(391, 790))
    assert (len(log.get()), log.attempts) == (800, 1)


def test_a_block_whose_times_go_back_is_no_restart():
    block = "".join(f"2030-01-01 00:0{step}:00 step {step} loss 2.0\n" for step in range(1, 9))
    assert read(block + "world size: 2\n" + block).attempts == 1


def test_a_restart_after_a_long_attempt_is_still_one():
    assert read(steps(1, 400) + steps(301, 350)).attempts == 2
    assert read(steps(1, 400) + "Starting\n" + steps(1, 50)).attempts == 2


def test_dicts_that_the_bar_gives_no_steps_keep_its_total():
    log = read(bar(7, 40) + "\n" + "".join(map(trainer_dict, (3.0, 2.0, 1.0))))
    assert (len(log.get()), log.facts["step_unit"], log.facts["total_steps"]) == (3, "reading", 40)


def loop(total, loss):
    return "".join(f"[{n}/{total}] loss {loss}\n" for n in range(1, total + 1))


def test_a_shorter_loop_between_two_passes_is_left_out_with_a_notice():
    log = read((loop(8, 2.0) + loop(3, 9.0)) * 2)
    assert (log.get(), log.attempts) == (dict.fromkeys(range(1, 17), 2.0), 1)
    assert "3 batches" in log.notices.pop()


def test_a_shorter_last_stage_is_kept():
    assert read(loop(8, 2.0) + loop(3, 1.0)).last("loss") == 1.0


def test_each_nodes_copy_of_a_dict_is_one_point_and_equal_losses_are_not():
    form = "{{'loss': 0.0, 'speed': {}, 'epoch': {}}}\n"
    copies = "".join(bar(s, 9) + "\n" + form.format(1.5, s / 10) + form.format(2.5, s / 10) for s in (1, 2))
    assert list(read(copies).get()) == [1, 2]
    assert len(read(bar(1, 9) + "\n" + "".join(form.format(1.5, s / 10) for s in (1, 2, 3))).get()) == 3
