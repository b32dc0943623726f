import gzip

import pytest

from dmon.follow import CHUNK_BYTES, Rewritten, open_log
from parsers.events import Unreadable


def read_all(file):
    return b"".join(iter(file.read, b""))


@pytest.mark.parametrize("name, pack", [("job.log", bytes), ("job.log.gz", gzip.compress)])
def test_a_file_of_several_chunks_is_read_whole_and_once(tmp_path, name, pack):
    data = b"".join(b"step %d\n" % step for step in range(CHUNK_BYTES // 4))
    (tmp_path / name).write_bytes(pack(data))
    assert read_all(open_log(tmp_path / name)) == data


def test_nuls_at_the_end_wait_for_their_data_and_cost_no_second_reading(tmp_path):
    (path := tmp_path / "job.log").write_bytes(b"one\n\0\0\0\0")
    file = open_log(path)
    assert read_all(file) == b"one\n"
    path.write_bytes(b"one\ntwo\n")
    assert read_all(file) == b"two\n"


def test_nuls_that_were_passed_ask_for_a_second_reading_once_they_fill(tmp_path):
    (path := tmp_path / "job.log").write_bytes(b"\0\0\0\0" + b"later\n" * 100)
    read_all(file := open_log(path))
    path.write_bytes(b"one\n" + b"later\n" * 100)
    with pytest.raises(Rewritten):
        file.read()


@pytest.mark.parametrize("filling, most_mb", [(b"\n", 2), (b"a", 70)])
def test_a_gzip_bomb_is_refused_early_however_large_it_is(tmp_path, filling, most_mb):
    (path := tmp_path / "job.log.gz").write_bytes(gzip.compress(filling * (4 << 20)) * 1000)
    file, unpacked = open_log(path), 0
    with pytest.raises(Unreadable, match="100 times its size"):
        while data := file.read():
            unpacked += len(data)
    assert unpacked < most_mb << 20
