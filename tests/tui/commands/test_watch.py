from tests import logs
from tests.commands import installed, refused, steps_text


def test_standard_input_without_a_terminal_gives_the_status():
    assert "step 9 / 100" in installed("-", stdin=steps_text(1, 9).rstrip()).out
    assert refused(installed("-", stdin="hello\n"), "Standard input has no training lines")


def test_ascii_holds_without_a_terminal_too(tmp_path):
    logs.write_run(tmp_path / "rün", gpus=True)
    out = installed("--ascii", tmp_path).out
    assert "FINISHED" in out and out.isascii()
