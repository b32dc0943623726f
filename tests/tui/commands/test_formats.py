def shown(dmon, *arguments):
    done = dmon("formats", *arguments)
    assert done.code == 0
    return done.out


def test_shows_the_format_and_what_each_line_gave(dmon, tmp_path):
    log = tmp_path / "job.out"
    log.write_text(
        "starting\n[rank 1] Step: 4 | Loss: 2.5000 | Global batch size: 1.02K \x1b]0;title\x07\x01\n"
    )
    text = shown(dmon, log)
    assert "format: picotron" in text and "2  [rank 1] Step: 4" in text
    assert "rank 1, step 4: loss=2.5, global_batch_size=1020" in text
    assert "\x1b" not in text and "\x01" not in text


def test_a_log_without_training_lines_points_to_a_pattern_which_then_reads_it(dmon, tmp_path):
    log = tmp_path / "job.out"
    log.write_text("@7 J<2.5>\n")
    assert "Try --pattern" in shown(dmon, log)
    assert "step 7: loss=2.5" in shown(dmon, log, "--pattern", r"@(?P<step>\d+) J<(?P<loss>.*)>")


def test_it_shows_as_many_lines_as_asked(dmon, tmp_path):
    log = tmp_path / "job.out"
    log.write_text("".join(f"step {step} loss 2.5\n" for step in range(1, 9)))
    assert shown(dmon, log, "-n", 2).count("loss=2.5") == 2


def test_without_a_path_it_lists_the_formats(dmon):
    assert "torchtitan" in shown(dmon)
