import pytest

from parsers.skim import skim
from tests.parsers.reading import read


@pytest.mark.parametrize(
    "line", ["Hello from rank 3 of 8", "rank 3/8", "Rank: 3 out of 8", "global_rank=3 / 8"]
)
def test_finds_the_rank_and_world_size_that_the_parser_reads(line):
    summary, log = skim("job.out", line.encode(), b""), read(line)
    assert (summary.declared, summary.world_size) == ({3}, 8)
    assert (set(log.hosts), log.facts["world_size"]) == ({3}, 8)


@pytest.mark.parametrize("line", ["local rank 3 of 8", "local_rank=3/8", "node_rank 3 of 8"])
def test_a_local_or_node_rank_is_no_rank(line):
    assert not skim("job.out", line.encode(), b"").ranks


def test_torchruns_summary_gives_the_lower_ranks_of_its_node():
    assert skim("job.err", b"[rank9]: boom", b"  rank      : 6 (local_rank: 2)").ranks == {4, 5, 6, 9}


def test_the_last_step_comes_from_the_tail():
    summary = skim("job.out", b"step 1 loss 2.5", b"step 70 loss 1.5\nstep 80 loss nan")
    assert (summary.has_loss, summary.last_step) == (True, 80)


def test_kernel_messages_are_evidence_unless_the_file_has_a_loss():
    head = b"[  81.200000] Out of memory: Killed process 412"
    assert skim("a.log", head, b"").evidence
    assert not skim("a.log", head, b"loss: 1.5").evidence
