import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parsers.failures.scan import first_trigger, scan_failures
from parsers.failures.signatures import SIGNATURES


@pytest.mark.parametrize("signature", SIGNATURES, ids=lambda signature: signature.sample[:50])
def test_each_signature_reads_its_sample(signature):
    sample = signature.sample.encode()
    assert first_trigger(sample) == 0
    (finding,) = scan_failures(sample)
    assert (finding.role, finding.cause) == (signature.role, signature.cause)


@pytest.mark.parametrize(
    "text",
    [
        "train.py:9: RuntimeWarning: CUDA out of memory detected, halving the batch",
        'sample: "Segmentation fault, said the model, and No space left on device"',
        "word_error_rate: 0.3",
        "Exception ignored in: <function f>\nTraceback (most recent call last):\n  File "
        "'a.py'\nOSError: closed",
        "WARNING upload failed, retrying\nTraceback (most recent call last):\n  File "
        "'a.py'\nTimeoutError: slow",
    ],
)
def test_warnings_prose_and_handled_errors_are_no_errors(text):
    assert [each for each in scan_failures(text.encode()) if each.role != "hint"] == []


def test_interleaved_tracebacks_are_told_apart():
    lines = [
        "[rank1]: Traceback (most recent call last):",
        "[rank0]: Traceback (most recent call last):",
        '[rank1]:   File "data.py", line 4, in fetch',
        '[rank0]:   File "train.py", line 9, in step',
        "[rank0]: RuntimeError: Connection closed by peer [10.0.0.2]:1",
        "[rank1]: _queue.Empty",
    ]
    victim, culprit = scan_failures("\n".join(lines).encode(), 10)
    assert (victim.role, victim.rank, victim.line) == ("victim", 0, 11)
    assert (culprit.role, culprit.rank, culprit.line) == ("own", 1, 10)
    assert "data.py" in culprit.text
    assert "train.py" not in culprit.text


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from([s.sample for s in SIGNATURES]).map(str.encode) | st.binary(max_size=9), max_size=9
    ),
    st.data(),
)
def test_any_mix_of_samples_and_noise_is_read_without_a_crash(pieces, data):
    glue = st.sampled_from(
        [b"\n", b"", b"\r", b"9" * 30, b"\n[rank1]: ", b"\nTraceback (most recent call last):\n"]
    )
    text = b"".join(piece + data.draw(glue) for piece in pieces)
    assert all(1 <= finding.line <= text.count(b"\n") + 1 for finding in scan_failures(text))
