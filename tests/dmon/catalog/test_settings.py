import pytest

from dmon.catalog import read_options
from dmon.errors import InputError


def test_the_command_lines_patterns_come_before_the_files(tmp_path):
    (tmp_path / "dmon.toml").write_text(
        "\ufeffpatterns = ['J=(?P<loss>\\S+)']\r\nnamed_formats = false\r\n", "utf-8"
    )
    (tmp_path / "logs").mkdir()
    options = read_options([tmp_path / "logs" / "train.log"], ["(?P<acc>.)"])
    assert (options.patterns, options.named_formats) == (("(?P<acc>.)", r"J=(?P<loss>\S+)"), False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('patterns = ["\\S"]', "single quotes"),
        ("pattern = 'x'", "'pattern' is not a setting"),
        ("patterns = [1]", "list of strings"),
        ("patterns = ['(']", "not a regular expression"),
        ("named_formats = 'no'", "true or false"),
    ],
)
def test_a_faulty_file_is_refused_by_name_with_the_fix(tmp_path, text, words):
    (tmp_path / "dmon.toml").write_text(text)
    with pytest.raises(InputError, match=rf"dmon\.toml.*{words}"):
        read_options([tmp_path])
