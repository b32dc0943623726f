"""The frameworks' formats, as data: each states only what the general reader cannot know."""

import re
from dataclasses import dataclass, field

from parsers import names
from parsers.vocabulary import IMPLIED_LOSS, STATED, Meaning, meaning_of

_MB, _GB, _MIB, _GIB = 1e6, 1e9, 2.0**20, 2.0**30
_FLOAT = r"-?(?:\d+\.\d+|nan|inf)"


@dataclass(frozen=True)
class NamedFormat:
    """One framework's lines, and every word that only it prints. The tests run each sample."""

    name: str
    # Finds the format's lines, in any letter case. It must treat all digits alike. Named groups, if it
    # has any, are the line's numbers, as with `--pattern`.
    signature: str
    # Lines of the format, and some of the last readings that they must give, or with None must not.
    sample: str
    gives: dict[str, float | None]
    # By a number's name, in the spelling of `vocabulary.key_of`.
    meanings: dict[str, Meaning] = field(default_factory=dict)
    # The counter counts samples, so it only orders the readings.
    counts_samples: bool = False
    # `Epoch 2/9` is the third of ten, so the 9 is no total.
    epochs_from_zero: bool = False
    # The rest holds on any line, matched by the signature or not. Patterns are in lower case.
    # As `meanings`, but by a pattern for the whole name, and also for TensorBoard's tags.
    words: dict[str, Meaning] = field(default_factory=dict)
    # Its name for the job's step counter.
    step_name: str | None = None
    # A pattern with the groups of `read_statements` and one of its `SUBJECTS`, and a sample of it.
    statements: dict[str, str] = field(default_factory=dict)
    # A pattern for digits that are no reading, and a sample of it.
    noise: dict[str, str] = field(default_factory=dict)
    # A pattern for whole TensorBoard tags that are no reading, and a sample of it.
    skipped_tags: dict[str, str] = field(default_factory=dict)


def _vram(unit: float) -> Meaning:
    return Meaning(names.VRAM_BYTES, unit, priority=STATED)


_STEP_SECONDS = Meaning(names.STEP_S, priority=STATED)

FORMATS = (
    NamedFormat(
        "picotron",
        r"Step: +\d+ *\| Loss: .{1,20}\| Global batch size:",
        "[rank 2] Step: 7     | Loss: 6.5000 | Global batch size:   4.10K | Tokens/s:  12.00K"
        " | Tokens/s/GPU:   3.00K | Tokens:  28.67K | MFU:  9.10% | Memory usage:   2.50GB",
        {"loss": 6.5, "tokens_per_s": 12e3, "tokens_per_s_per_device": 3e3, "tokens_seen": 28670},
        {"tokens": Meaning("tokens_seen")},
    ),
    NamedFormat(
        "composer",
        r"\[batch=\d+/\d+\]:|Train (?:memory|loss/train)/",
        "[batch=4/90]:\n\t Train memory/current_allocated_mem: 1.5000\n\t Train loss/train/total: 3.2500\n"
        "\t Train l2_norm/grad/global: 0.5000",
        {"loss": 3.25, "vram_bytes": 1.5e9, "grad_norm": 0.5},
        words={
            "memory/(?:current_)?allocated_mem": _vram(_GB),
            "l2_norm/grad/global": Meaning(names.GRAD_NORM, priority=1),
        },
    ),
    NamedFormat(
        "deepspeed",
        r"RunningAvgSamplesPerSec=|step=\d+, skipped=\d",
        "epoch=0/micro_step=8/global_step=4, RunningAvgSamplesPerSec=31.5, CurrSamplesPerSec=30.5,"
        " MemAllocated=2.0GB, MaxMemAllocated=3.0GB",
        {"samples_per_s": 30.5, "vram_bytes": 2 * _GIB},
        {"memallocated": _vram(_GIB)},
    ),
    NamedFormat(
        "gpt-neox",
        r"samples/sec: .{1,20}\| iteration +\d+/",
        " samples/sec: 9.500 | iteration       20/     400 | elapsed time per iteration (ms): 250.0"
        " | lm_loss: 7.500000E+00 |",
        {"loss": 7.5, "samples_per_s": 9.5, "step_s": 0.25},
    ),
    NamedFormat(
        "megatron",
        r"iteration +\d+/ *\d+ \| consumed samples|memory \(MB\) \| allocated:",
        " iteration        3/     100 | consumed samples:   96 | lm loss: 9.250000E+00 | loss scale: 1.0 |\n"
        "[Rank 0] (after 3 iterations) memory (MB) | allocated: 512.0 | max allocated: 900.0",
        {"loss": 9.25, "vram_bytes": 512 * _MIB},
        {"allocated": _vram(_MIB)},
        # After --exit-duration-in-mins, --exit-interval or a signal.
        statements={
            r"\[(?P<planned>exiting program) (?:after|at)": "[exiting program at iteration 40] datetime: x"
        },
        # Copies of a series, against something other than the step.
        skipped_tags={".*_vs_(?:samples|tokens)": "lm loss vs samples"},
    ),
    NamedFormat(
        "torchtitan",
        r"step: +\d+ +loss: .{1,60}memory: .{1,40}\b[tw]ps: ",
        "step: 30  loss:  5.1250  grad_norm:  1.5000  memory: 10.00GiB(12.50%)  tps: 4,100  mfu: 31.00%\n"
        "step: 40  loss:  5.1250  memory: 10.00GiB(12.50%)  wps: 4,200",
        {"loss": 5.125, "tokens_per_s_per_device": 4200, "tokens_per_s": None, "vram_bytes": 10 * _GIB},
        dict.fromkeys(("tps", "wps"), Meaning(names.TOKENS_PER_S_PER_DEVICE)),
        # Experts share the ranks of the other dimensions, so `ep` is no factor of the world size.
        statements={
            r"device mesh with parallelism: (?P<mesh>pp=\d{1,7}(?:, (?:dp_\w{1,9}|cp|tp)=\d{1,7}){4})\b": (
                "device mesh with parallelism: pp=2, dp_replicate=1, dp_shard=4, cp=1, tp=2, ep=4"
            ),
            r"-d device mesh with \[[^\]]{1,200}\], \[(?P<mesh>\d{1,7}(?:, \d{1,7}){0,7})\]": (
                "2-D device mesh with ['dp_shard', 'tp'], [4, 2]"
            ),
        },
    ),
    NamedFormat(
        "lingua",
        r"step: \d+ +acc: \d+ +loss: .{1,100} wps: ",
        "step: 20  acc: 0  loss:  6.25  grad: 1.50e+00  flops: 1.00e+14  wps: 2.00e+04  iter:  0.5000",
        {"loss": 6.25, "tokens_per_s_per_device": 2e4, "grad_norm": 1.5, "step_s": 0.5},
        {
            "wps": Meaning(names.TOKENS_PER_S_PER_DEVICE),
            "grad": Meaning(names.GRAD_NORM),
            "iter": _STEP_SECONDS,
        },
    ),
    NamedFormat(
        "torchtune",
        r"Step \d+ \| loss:\S+ lr:",
        "Step 3 | loss:1.25 lr:0.0001 tokens_per_second_per_gpu:900.5 peak_memory_alloc:12.5",
        {"loss": 1.25, "vram_bytes": 12.5 * _GIB},
        {"peak_memory_alloc": _vram(_GIB)},
    ),
    NamedFormat(
        "verl",
        r"step:\d+ - .{0,20000}\b(?:actor|critic)/",
        "step:4 - actor/pg_loss:0.125 - perf/max_memory_allocated_gb:40.5 - perf/time_per_step:60.5"
        " - perf/throughput:800.5",
        {"loss": 0.125, "vram_bytes": 40.5 * _GIB, "step_s": 60.5, "tokens_per_s_per_device": 800.5},
        {
            "perf/max_memory_allocated_gb": _vram(_GIB),
            "perf/time_per_step": _STEP_SECONDS,
            "perf/throughput": Meaning(names.TOKENS_PER_S_PER_DEVICE),
        },
    ),
    NamedFormat(
        "nanotron",
        r"iteration: \d+ / \d+ \| consumed_tokens:",
        "iteration: 5 / 50 | consumed_tokens: 41K | tokens_per_sec: 8.2K | tokens_per_sec_per_gpu: 4.1K"
        " | lm_loss: 9 | cuda_memory_allocated: 1.5G\n"
        "iteration: 6 / 50 | consumed_tokens: 49K | lm_loss: 8.75 | hd_used_memory_tb: 60G",
        {"loss": 8.75, "tokens_per_s": 8200, "vram_bytes": 1.5e9, "hd_used_memory_tb": 60e9},
        # `hd` is the disk.
        words={"hd_used_memory_tb": Meaning("hd_used_memory_tb")},
        noise={r"\|(?:[dpt]p=\d{1,4}\|){3}": "[INFO|DP=0|PP=1|TP=0|gpu-a]"},
    ),
    NamedFormat(
        "olmo",
        r"\[step=\d+/\d+[,\]]|System/Peak GPU Memory",
        "[step=2/500]\n    train/CrossEntropyLoss=9.500\n    System/Peak GPU Memory (MB)=12,000",
        {"loss": 9.5, "vram_bytes": 12e9},
        words={"system/peak_gpu_memory(?:_mb)?": _vram(_MB)},
        # The host with its local rank, and the logger with its line.
        noise={r"(?<![\w.-])[\w.-]{1,80}:\d{1,2}\s{1,8}olmo[\w.]{1,80}:\d{1,5}": "gpu-a:0\tolmo.train:90"},
    ),
    NamedFormat(
        "llm.c",
        r"step +\d+/\d+ \| loss .{1,30}z\)\|",
        "step    9/700 | loss 7.250000 (-1.10z)| norm 1.2000 (+0.20z)| lr 1.00e-04 | 500.00 ms"
        " | 40.0% bf16 MFU | 65536 tok/s",
        {"loss": 7.25, "tokens_per_s": 65536, "step_s": 0.5},
    ),
    NamedFormat(
        "llm.c-file",
        rf"^s:(?P<step>\d+) (?:tel:(?P<eval_loss>{_FLOAT})"
        rf"|trl:(?P<loss>{_FLOAT})(?: lr:(?P<lr>{_FLOAT}) norm:(?P<grad_norm>{_FLOAT}))?)$",
        "s:0 tel:10.9500\ns:0 trl:10.9550 lr:0.000100 norm:15.25",
        {"loss": 10.955, "eval_loss": 10.95, "grad_norm": 15.25},
    ),
    NamedFormat(
        "build-nanogpt",
        r"^(?P<step>\d+) (?:train (?P<loss>\d+\.\d+|nan)|val (?P<eval_loss>\d+\.\d+|nan))$",
        "0 val 10.9500\n0 train 10.955000\n1 train 10.900000",
        {"loss": 10.9, "eval_loss": 10.95},
    ),
    NamedFormat(
        "modded-nanogpt",
        r"step:\d+/\d+ .{0,60}train_time:\d",
        "step:11/900 train_time:2750ms step_avg:250.00ms",
        {"step_s": 0.25},
        {"step_avg": Meaning(names.STEP_S, 1e-3, priority=STATED)},
    ),
    NamedFormat(
        "basicsr",
        r"\[epoch: *\d+, iter: *[\d,]+, lr:\(",
        "[x4..][epoch:  3, iter:   1,200, lr:(2.000e-04,)] l_pix: 2.5000e-02",
        {"loss": 0.025},
        words={r"l_(?:pix|total|g_\w+)": Meaning(names.LOSS, priority=IMPLIED_LOSS)},
    ),
    NamedFormat(
        "mmengine",
        r"(?:Iter|Epoch)(?:\(train\))? +(?:\[\d+\])?\[ *\d+/\d+\]\s.{0,200}data_time: ",
        "Iter(train) [ 50/800]  lr: 1.0000e-02  eta: 0:03:00  time: 0.2500  data_time: 0.0100  memory: 2048"
        "  loss: 0.7500",
        {"loss": 0.75, "vram_bytes": 2048 * _MIB, "step_s": 0.25},
        {"memory": _vram(_MIB), "time": _STEP_SECONDS},
    ),
    NamedFormat(
        "detectron2",
        r"iter: \d+ .{0,2000}max_mem: \d+M",
        "eta: 0:10:00  iter: 19  total_loss: 1.75  loss_cls: 0.5  time: 0.5000  lr: 0.0002  max_mem: 3000M",
        {"loss": 1.75, "vram_bytes": 3000 * _MIB, "step_s": 0.5},
        {"max_mem": _vram(_MIB / _MB), "time": _STEP_SECONDS},
    ),
    NamedFormat(
        "metriclogger",
        r"\] +eta: .{1,4000}time: [\d.]+ +data: ",
        "Epoch: [2]  [ 10/500]  eta: 0:04:00  loss: 1.5 (1.75)  time: 0.5000  data: 0.0010  max mem: 4096",
        {"loss": 1.5, "vram_bytes": 4096 * _MIB, "step_s": 0.5},
        {"max_mem": _vram(_MIB), "time": _STEP_SECONDS},
    ),
    NamedFormat(
        "mnist",
        r"Train Epoch: \d+ \[ *\d+/\d+ \( *\d+%\)\]|^loss: +[\d.]+  \[ *\d+/ *\d{4,9}\]$",
        "Train Epoch: 1 [0/1280 (0%)]\tLoss: 2.250000\nTrain Epoch: 1 [640/1280 (50%)]\tLoss: 1.125000",
        {"loss": 1.125},
        counts_samples=True,
        statements={r"am worker (?P<rank>\d{1,7}) of (?P<world>\d{1,7})\b": "I am worker 1 of 4."},
    ),
    NamedFormat(
        "fairseq",
        r"train_inner.{0,2000}num_updates",
        "train_inner | epoch 002:     40 / 60 loss=6.5, wps=2000.5, ups=4, num_updates=100, lr=0.0001",
        {"loss": 6.5, "tokens_per_s": 2000.5, "step_s": 0.25},
        {"ups": Meaning(names.STEP_S, inverse=True)},
        step_name="num_updates",
        statements={r"distributed init \(rank (?P<rank>\d{1,7})\)": "| distributed init (rank 3): env://"},
    ),
    NamedFormat(
        "lightning",
        r"Epoch \d.{1,400}\bv_num[=:]",
        "Epoch 1/1 ━━━━━━━━━━ 8/8 0:00:02 • 0:00:00 4.00it/s v_num: 0 train_loss: 0.625",
        {"loss": 0.625, "step_s": 0.25},
        epochs_from_zero=True,
        statements={
            r"global_rank: (?P<rank>\d{1,7}), member: \d{1,7}/(?P<world>\d{1,7})": (
                "Initializing distributed: GLOBAL_RANK: 1, MEMBER: 2/4"
            ),
            r"starting with (?P<world>\d{1,7}) processes": "Starting with 4 processes",
            r"(?P<resume>(?:load|restor)(?:ed|ing) (?:the )?states from)": "Restoring states from last.ckpt",
            r"(?P<finished>trainer\.fit. stopped: .max_)": "`Trainer.fit` stopped: `max_epochs=2` reached.",
            r"(?P<finished>signaling trainer to stop)": "Best score: 0.5. Signaling Trainer to stop.",
            r"\] (?P<stopped>received sigterm): \d": "[rank: 1] Received SIGTERM: 15",
        },
        noise={r"\bv_num[=:] ?\w{1,12}": "v_num=17"},
        # A placeholder.
        skipped_tags={"hp_metric": "hp_metric"},
    ),
    NamedFormat(
        "mlperf",
        r':::MLLOG .{0,400}train_loss"',
        ':::MLLOG {"key": "tracked_stats", "value": {"reduced_train_loss": 4.5}, "metadata": {"step": 31}}',
        {"loss": 4.5},
        statements={
            r'"(?P<finished>run_stop)".{0,300}"status": "success"': '"run_stop", {"status": "success"}',
            r'"(?P<stopped>run_stop)".{0,300}"status": "aborted"': '"run_stop", {"status": "aborted"}',
        },
    ),
    NamedFormat(
        "hf-trainer",
        r"\{'loss': .{0,4000}'epoch': ",
        "{'loss': '2.5', 'grad_norm': '0.75', 'learning_rate': '0.001', 'epoch': '1'}",
        {"loss": 2.5, "lr": 0.001, "epoch": 1},
        statements={
            r"(?P<finished>train_runtime.{1,300}train_loss['\"])": "{'train_runtime': 9, 'train_loss': 2.5}",
            r"(?P<finished>train_loss['\"].{1,60}train_runtime)": '{"train_loss": 2.5, "train_runtime": 9}',
        },
        # The closing averages over the whole run.
        skipped_tags={"train/train_(?:loss|samples_per_second|steps_per_second)": "train/train_loss"},
    ),
)
# The dict of Hugging Face's Trainer, whose step is only in its progress bar.
TRAINER_DICT = re.compile(r"\{'(?:eval_)?\w{0,40}loss': ", re.IGNORECASE)


def _in_lower_case(pattern: str) -> re.Pattern[str]:
    """A search in text in lower case is many times quicker than one with `re.IGNORECASE`."""
    return re.compile(re.sub(r"(?<![\\?])[A-Z]", lambda letter: letter[0].lower(), pattern))


_SIGNATURES = [(each, _in_lower_case(each.signature)) for each in FORMATS]
_WORDS = [(re.compile(word), meaning) for each in FORMATS for word, meaning in each.words.items()]


def find_format(text: str) -> tuple[NamedFormat, re.Match[str]] | None:
    """The first format whose signature is in a line."""
    lower = text.lower()
    for each, signature in _SIGNATURES:
        if found := signature.search(lower):
            return each, found
    return None


def meaning_in_any_log(key: str, unit: str = "") -> Meaning:
    """What a name means by some format's `words`, or else by the general vocabulary."""
    return next((meaning for word, meaning in _WORDS if word.fullmatch(key)), None) or meaning_of(key, unit)
