import pytest

from tests.logs import write_run
from tests.tui.driving import driven, opened


@driven
async def test_the_cursor_gives_values_and_the_axis_follows_the_keys(tmp_path):
    write_run(tmp_path, 1, 40, change=lambda rank, step: {"loss": 100 - step})
    async with opened(tmp_path, size=(120, 30)) as screen:
        await screen.sees("loss 60.00")
        await screen.press("left", "left", "left", then="at step 38")
        assert "loss 62.00" in screen.text
        await screen.press("+", "l", "s", then="zoomed, log, smoothed")
        await screen.press("x", then="by time")
        await screen.press("x", then=lambda text: "by tokens" in text and "100k" in text)


@driven
async def test_evidence_keeps_a_frames_file_and_function_when_its_path_is_long(tmp_path):
    frame = f'  File "/{"deep/" * 30}loader.py", line 88, in load_shard'
    (tmp_path / "job.out").write_text(f"Traceback (most recent call last):\n{frame}\nKeyError: 1\n")
    async with opened(tmp_path) as screen:
        await screen.sees("deep/loader.py:88 in load_shard")


@driven
async def test_evidence_of_one_long_line_keeps_its_end(tmp_path):
    (tmp_path / "job.out").write_text("[" + "'--flag', " * 60 + "] exits with return code = -9\n")
    async with opened(tmp_path) as screen:
        await screen.sees("exits with return code = -9")


@driven
async def test_two_paths_are_overlaid(tmp_path):
    write_run(tmp_path / "a", 1, 5, change=lambda rank, step: {"loss": 1})
    write_run(tmp_path / "b", 1, 9, change=lambda rank, step: {"loss": 2})
    async with opened(tmp_path / "a", tmp_path / "b") as screen:
        await screen.sees("loss: a 1.000  b 2.000")


@pytest.mark.parametrize(
    ("mib", "charted"),
    [(lambda step: 300 + min(step, 5) * 40, False), (lambda step: 300 + step, True)],
    ids=["flat after its first steps", "growing"],
)
@driven
async def test_without_a_gpu_ram_is_charted_only_if_it_changes(tmp_path, mib, charted):
    write_run(tmp_path, 2, 200, change=lambda rank, step: {"ram_bytes": mib(step) * 2**20})
    async with opened(tmp_path, size=(120, 40)) as screen:
        await screen.sees("FINISHED")
        assert ("╭ RAM 500 MiB" in screen.text) == charted
        assert screen.text.count("╭") == 2 + charted
        assert "VRAM" not in screen.text


@driven
async def test_shortened_evidence_spends_no_line_on_the_marks_under_code(tmp_path):
    frame = '  File "train.py", line 9, in step\n    loss = model(batch)\n           ^^^^^^^^^^^^\n'
    (tmp_path / "job.out").write_text(f"Traceback (most recent call last):\n{frame * 20}KeyError: 1\n")
    async with opened(tmp_path) as screen:
        await screen.sees("loss = model(batch)")
        assert "^" not in screen.text
