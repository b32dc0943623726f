import pickle
import random

import pytest

from parsers.detect import ReadOptions, choose_parser
from tests.parsers.reading import read


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("a", pickle.dumps({"loss": 1.0})),
        ("a", b"PK\x03\x04loss 1.0"),
        ("a", random.Random(0).randbytes(4000)),
        ("a.pt", b""),
    ],
    ids=["pickle", "zip", "random", "by name"],
)
def test_a_binary_file_has_no_parser(name, head):
    assert choose_parser(name, head, ReadOptions()) is None


def test_a_log_that_only_opens_with_json_is_read_as_text():
    log = read('{"model": "tiny"}\n' + "{'loss': 2.0, 'epoch': 0.5}\n")
    assert (log.get(), log.damaged) == ({1: 2.0}, 0)
