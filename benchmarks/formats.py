"""How fast the parsers read, beside a bare scan of the same bytes. The logs are made up.

python benchmarks/formats.py [--megabytes 20]
"""

import argparse
import random
import re
import struct
import time
from collections.abc import Callable
from functools import cache, partial

from parsers.detect import HEAD_BYTES, ReadOptions, choose_parser
from parsers.events import Readings
from parsers.tensorboard.tfrecords import masked_crc

CHUNK_BYTES = 4 << 20
REPEATS = 3
NAMED_TARGET_MB_S, GENERAL_TARGET_MB_S = 25, 10

_BARE_SCAN = re.compile(rb"([A-Za-z_/]+)'?[:= ] *([-+]?\d[\d.e+-]*)")
_random = random.Random(0)


def _stamp(step: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(1_750_000_000 + step))


def picotron(step: int) -> str:
    rate = _random.uniform(30, 40)
    return (
        f"[rank 0] Step: {step:<5d} | Loss: {_random.uniform(2, 4):6.4f} | Global batch size:   1.02K"
        f" | Tokens/s: {rate:6.2f}K | Tokens/s/GPU: {rate / 2:6.2f}K | Tokens: {step / 1000:6.2f}M"
        " | MFU: 41.20% | Memory usage:  12.50GB\n"
    )


def megatron(step: int) -> str:
    return (
        f" [{_stamp(step)}] iteration {step:8d}/ 9000000 | consumed samples: {step * 256:12d}"
        f" | elapsed time per iteration (ms): {_random.uniform(900, 1100):.1f} | learning rate: 3.000000E-04"
        f" | global batch size:   256 | lm loss: {_random.uniform(2, 4):.6E} | loss scale: 1.0"
        f" | grad norm: {_random.random():.3f} | number of skipped iterations:   0"
        " | number of nan iterations:   0 |\n"
    )


def composer(step: int) -> str:
    keys = ["loss/train/total", "metrics/train/LanguagePerplexity", "time/total", "lr-AdamW/group0"]
    keys += [
        f"throughput/{of}{what}_per_sec"
        for of in ("", "device/")
        for what in ("batches", "samples", "tokens")
    ]
    keys += [
        f"memory/{when}_{what}_mem" for when in ("current", "peak") for what in ("allocated", "reserved")
    ]
    return f"[batch={step}/9000000]:\n" + "".join(
        f"\t Train {key}: {_random.uniform(2, 4):.4f}\n" for key in keys
    )


def logged(step: int) -> str:
    return (
        f"{_stamp(step)},123 INFO epoch {step // 5000} step {step} | loss={_random.uniform(2, 4):.4f}"
        f" lr={_random.random() / 1000:.2e} acc={_random.random():.3f}"
        f" | {_random.randrange(9000, 11000)} tok/s\n"
    )


def json_lines(step: int) -> str:
    values = ", ".join(f'"{name}": {_random.random()!r}' for name in ("loss", "lr", "grad_norm", "acc"))
    return f'{{"step": {step}, {values}}}\n'


def terse(step: int) -> str:
    return f"iter {step}: loss {_random.uniform(2, 4):.4f}, time {_random.uniform(40, 60):.2f}ms\n"


def nccl_noise(step: int) -> str:
    address, bus = _random.getrandbits(47), _random.getrandbits(20)
    noise = f"node01:4242:4311 [3] NCCL INFO comm {address:#x} rank 3 nranks 8 cudaDev 3 busId {bus:x}\n"
    return noise if step % 8 else terse(step)


def text_log(line: Callable[[int], str], size: int) -> bytes:
    lines: list[str] = []
    while size > 0:
        lines.append(line(len(lines) + 1))
        size -= len(lines[-1])
    return "".join(lines).encode()


@cache
def _header(length: int) -> bytes:
    return struct.pack("<QI", length, masked_crc(struct.pack("<Q", length)))


def event_file(steps: int, scalars: int, loss: Callable[[int], float] = float) -> bytes:
    """Scalars as torch's SummaryWriter lays them out, less the checksum of the data."""
    tags = [b"train/loss", *(b"train/metric_%d" % index for index in range(1, scalars))]
    frames = [b"\x2a%c\x0a%c\x0a%c%b\x15" % (len(tag) + 9, len(tag) + 7, len(tag), tag) for tag in tags]
    records = []
    for step in range(1, steps + 1):
        groups = [(step >> shift) & 0x7F for shift in range(0, step.bit_length(), 7)]
        opening = struct.pack("<BdB", 0x09, 1.75e9 + step, 0x10) + bytes(
            [*(g | 0x80 for g in groups[:-1]), groups[-1]]
        )
        for frame in frames:
            event = (
                opening + frame + struct.pack("<f", loss(step) if frame is frames[0] else _random.random())
            )
            records.append(_header(len(event)) + event + bytes(4))
    return b"".join(records)


def parse(name: str, data: bytes) -> None:
    parser = choose_parser(name, data[:HEAD_BYTES], ReadOptions())
    assert parser
    losses = 0
    for start in range(0, len(data), CHUNK_BYTES):
        events = parser.feed(data[start : start + CHUNK_BYTES])
        losses += sum(
            len(event.rows) for event in events if isinstance(event, Readings) and "loss" in event.names
        )
    assert losses > len(data) / 1000, f"{name} gave only {losses} losses"


def cpu_seconds(work: Callable[[], object]) -> float:
    timings = []
    for _ in range(REPEATS):
        start = time.process_time()
        work()
        timings.append(time.process_time() - start)
    return min(timings)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--megabytes", type=float, default=20, help="the size of each text log")
    size = int(arguments.parse_args().megabytes * 1e6)
    print("made-up log".ljust(30), "bytes a line   MB/s target bare regex time ratio")
    for title, line, target in (
        ("Picotron", picotron, NAMED_TARGET_MB_S),
        ("Megatron-LM", megatron, NAMED_TARGET_MB_S),
        ("Composer", composer, NAMED_TARGET_MB_S),
        ("general: logger's lines", logged, GENERAL_TARGET_MB_S),
        ("general: JSON lines", json_lines, GENERAL_TARGET_MB_S),
        ("general: terse prints", terse, GENERAL_TARGET_MB_S),
        ("general: amid NCCL's lines", nccl_noise, GENERAL_TARGET_MB_S),
    ):
        data = text_log(line, size)
        ours, bare = (
            cpu_seconds(partial(parse, "job.log", data)),
            cpu_seconds(partial(_BARE_SCAN.findall, data)),
        )
        megabytes, width = len(data) / 1e6, len(data) // data.count(b"\n")
        print(
            f"{title:30} {width:12} {megabytes / ours:6.1f} {target:6}",
            f"{megabytes / bare:10.1f} {ours / bare:10.2f}",
        )
    data = event_file(100_000, 8)
    seconds = cpu_seconds(partial(parse, "events.out.tfevents.0", data))
    print(f"TensorBoard events, 100,000 steps x 8 scalars ({len(data) / 1e6:.0f} MB): {seconds:.2f} s of CPU")


if __name__ == "__main__":
    main()
