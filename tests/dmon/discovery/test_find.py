import gzip
import json
import os

import pytest

from dmon.discovery import find, walk
from dmon.discovery.find import discover, discover_all
from dmon.errors import InputError
from tests.logs import snapshot

LOSS = "step 1 loss 2.0\nstep 2 loss 1.0\n"


def start(rank, job_id=None):
    record = {"event": "start", "time": 1.0, "v": 1, "rank": rank, "world_size": 2, "host": "n", "pid": 1}
    return json.dumps(record | {"job_id": job_id}) + "\n"


def write(root, files):
    for name, text in (files if isinstance(files, dict) else dict.fromkeys(files, LOSS)).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def runs(root, files):
    """For each run, its files in reading order, as name, name@rank or name:role."""
    write(root, files)

    def shown(file):
        rank, role = (
            "" if file.rank is None else f"@{file.rank}",
            "" if file.role == "log" else f":{file.role}",
        )
        return f"{file.path.relative_to(root)}{rank}{role}"

    return sorted([shown(file) for file in run.files] for run in discover(root).runs)


@pytest.mark.parametrize(
    "files",
    [
        ["slurm-7.err", "slurm-7.out"],
        ["job.sh.e123", "job.sh.o123"],
        ["errors-48211.err", "train-48211.out"],
        ["err/48211.txt", "out/48211.txt"],
        ["train_rank0.log@0", "train_rank2.log@2", "train_rank10.log@10"],
        ["48211_0_log.err@0", "48211_0_log.out@0", "48211_1_log.out@1"],
        ["out/1/rank.0/stderr@0", "out/1/rank.0/stdout@0", "out/1/rank.1/stdout@1"],
        ["x/attempt_0/0/stdout.log@0", "x/attempt_0/1/stdout.log@1", "x/attempt_1/0/stdout.log@0"],
        ["gpt-worker-0.log", "gpt-worker-1.log", "gpt-master-0.log"],
        ["train.log.2", "train.log.1", "train.log"],
        ["train.2024-05-01.log.gz", "train.2024-05-02.log", "train.log"],
        [*(f"a.2024-05-01_09-30-00_000123{count}.log" for count in ("", ".2", ".10")), "a.log"],
        ["events.out.tfevents.5.h.9.2", "events.out.tfevents.5.h.9.10", "events.out.tfevents.6.h.1.0"],
    ],
    ids=lambda files: files[0],
)
def test_one_jobs_files_form_one_run_in_reading_order(tmp_path, files):
    assert runs(tmp_path, [name.partition("@")[0] for name in files]) == [files]


@pytest.mark.parametrize(
    "files",
    [
        ["slurm-7.out", "slurm-8.out"],
        ["slurm-7_0.out", "slurm-7_1.out"],
        ["run1.log", "run2.log"],
        ["train.2024-05-01_09-30-00_000123.log", "train.2024-05-02_09-30-00_000123.log"],
        ["train_2024-05-01.log", "train.log"],
        ["gpt_10000.out", "bert_10000.out"],
        ["train_gpu0.log", "train_gpu1.log"],
        ["lora_rank8.log", "lora_rank16.log"],
        ["sft_rank8.log", "sft_rank16.log"],
        ["a/train.log", "b/train.log"],
        ["train.csv", "train.log"],
    ],
    ids=lambda files: files[0],
)
def test_different_jobs_stay_apart_under_different_names(tmp_path, files):
    assert len(runs(tmp_path, files)) == len({run.name for run in discover(tmp_path).runs}) == 2


def test_nodes_whose_ranks_complement_each_other_are_one_run(tmp_path):
    files = {
        f"{host}.log": f"Hello from rank {rank} of 2 on {host}\n{LOSS}"
        for rank, host in enumerate(("ada", "bo"))
    }
    other_job = {"solo.log": f"Hello from rank 0 of 1 on cy\n{LOSS}"}
    assert runs(tmp_path, files | other_job) == [["ada.log@0", "bo.log@1"], ["solo.log"]]


def test_a_job_whose_rank_0_printed_nothing_is_not_joined_to_another_jobs_rank_0(tmp_path):
    files = {"sft1.log": f"[rank0] {LOSS}", "sft2.log": "[rank1]: timeout\n  rank      : 1 (local_rank: 1)\n"}
    assert runs(tmp_path, files) == [["sft1.log"], ["sft2.log"]]


def test_nodes_whose_rendezvous_failed_are_one_run_by_their_command(tmp_path):
    command = "+ torchrun --nnodes=2 --rdzv_endpoint=head:29400 train.py\n"
    assert runs(tmp_path, {"srv-a.log": command, "srv-b.log": command}) == [["srv-a.log", "srv-b.log"]]


def test_evidence_joins_the_run_it_names_and_is_never_a_run(tmp_path):
    assert runs(tmp_path, {"dmesg-48211.txt": "NVRM: Xid 79\n"}) == []
    assert runs(tmp_path, ["slurm-48211.out", "slurm-48212.out"]) == [
        ["slurm-48211.out", "dmesg-48211.txt:evidence"],
        ["slurm-48212.out"],
    ]


def test_a_kernels_log_is_evidence_under_any_name(tmp_path):
    files = {"train.log": LOSS, "node3.log": "[ 1234.567890] NVRM: Xid 79\n"}
    assert runs(tmp_path, files) == [["train.log", "node3.log:evidence"]]


def test_a_harness_run_takes_its_output_its_gpus_and_slurms_file(tmp_path):
    files = {
        "logs/gpt/rank0.jsonl": start(0, "48211"),
        "logs/gpt/rank0.out": LOSS,
        "logs/gpt/gpus-n.jsonl": "",
    }
    expected = [
        "logs/gpt/gpus-n.jsonl",
        "logs/gpt/rank0.jsonl@0",
        "logs/gpt/rank0.out@0:output",
        "slurm-48211.out:evidence",
    ]
    assert runs(tmp_path, files | {"slurm-48211.out": LOSS}) == [expected]
    (run,) = discover(tmp_path / "logs").runs
    assert (run.name, run.job_id, run.files[-1].path.name) == ("gpt", "48211", "slurm-48211.out")


def test_only_the_latest_checkpoints_trainer_state_is_read(tmp_path):
    files = [f"sft/checkpoint-{step}/trainer_state.json" for step in (500, 1000)]
    assert runs(tmp_path, files) == [files[1:]]


def test_unrelated_files_are_no_run(tmp_path):
    corpus = "The loss of the ship was a step too far, said 3 of them.\n" * 30_000
    clutter = {
        "model.pt": "x",
        "train.py": LOSS,
        "corpus.txt": corpus,
        "notes.txt": "hello",
        ".git/x.log": LOSS,
    }
    logs = {
        "big.txt": "".join(f"step {n} loss 1.0\n" for n in range(80_000)),
        "old.txt.gz": gzip.compress(LOSS.encode()),
    }
    os.mkfifo(tmp_path / "pipe.log")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "self.log").symlink_to("self.log")
    assert runs(tmp_path, clutter | logs) == [["big.txt"], ["old.txt.gz"]]


def test_a_file_given_as_the_path_brings_its_other_stream(tmp_path):
    write(tmp_path, ["slurm-7.out", "slurm-7.err", "slurm-8.out"])
    (run,) = discover(tmp_path / "slurm-7.out").runs
    assert ([file.path.name for file in run.files], run.job_id) == (["slurm-7.err", "slurm-7.out"], "7")


def test_files_named_together_are_grouped_as_in_a_folder(tmp_path):
    names = ["rank0.log", "rank1.log", "other.dat"]
    write(tmp_path, names)
    (found,) = discover_all([tmp_path / name for name in names])
    assert sorted(len(run.files) for run in found.runs) == [1, 2]


def test_a_run_keeps_its_path_as_it_gains_files(tmp_path):
    write(tmp_path, ["train_rank0.log"])
    (before,) = discover(tmp_path).runs
    write(tmp_path, ["train_rank1.log", "train_rank0.err"])
    assert [run.path for run in discover(tmp_path).runs] == [before.path]


def test_a_missing_path_holds_nothing(tmp_path):
    assert discover(tmp_path / "not" / "yet").runs == ()


@pytest.mark.parametrize(("module", "limit"), [(walk, "MAX_ENTRIES_PER_FOLDER"), (find, "MAX_RUNS")])
def test_past_a_limit_it_says_so_and_goes_on(tmp_path, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 3)
    write(tmp_path, [f"run{n}.log" for n in range(5)])
    found = discover(tmp_path)
    assert len(found.runs) == 3 and len(found.notices) == 1


PASTED = "step 10 loss 2.5\nstep 20 loss 2.4\n"
NOT_LOGS = {
    "README": PASTED,
    "CHANGELOG.txt": PASTED,
    "pkg-1.0.dist-info/METADATA": PASTED,
    "launch": f"#!/bin/sh\n{PASTED}",
    "plan.txt": f"# Monday\n- try a wider model\nWe saw this on the second node:\n{PASTED}",
    "train.csv": "policy,region,age,loss\n1,north,40,2213.5\n2,south,31,90.25\n",
    "payments.tsv": "step\tkind\tamount\tflag\n1\tcash\t9.5\t0\n2\tcard\t3.5\t1\n",
    "chats.jsonl": json.dumps({"id": 1, "score": 2, "text": 'I get {"step": 1, "loss": 2}'}) + "\n",
}
LOGS = {
    "ag_news.txt": f"Loading the data from the cache.\n{PASTED * 2}",
    "gpt.txt": 'Building the model on one GPU.\nTraceback (most recent call last):\n  File "a"\nKeyError\n',
    "train.csv": "Run 7\nepoch;train_loss;seconds\n1;2,5;30\n",
    "curve.csv": "loss\n2.5\n2.4\n",
    "history.csv": "a,b,c,loss\n1,2,3,2.5\n",
    "gpt.jsonl": '{"global_step": 1, "train/loss": 2.5, "tokens": 8}\n',
    "pod.jsonl": '{"level": "info", "msg": "step 1 loss 2.5"}\n',
}


@pytest.mark.parametrize("name", NOT_LOGS)
def test_a_document_or_a_data_set_is_a_run_only_when_it_is_named(tmp_path, name):
    assert runs(tmp_path, {name: NOT_LOGS[name]}) == []
    assert len(discover(tmp_path / name).runs) == 1


@pytest.mark.parametrize("name", LOGS)
def test_a_log_with_a_doubtful_ending_is_a_run(tmp_path, name):
    assert runs(tmp_path, {name: LOGS[name]}) == [[name]]


@pytest.mark.parametrize("name", ["train.log.gz", "gpt.txt.gz"])
def test_a_plain_file_named_as_a_compressed_one_is_read(tmp_path, name):
    write(tmp_path, [name])
    run = snapshot(tmp_path)
    assert (run.step, run.loss.last, run.notices) == (2, 1, ())


@pytest.mark.parametrize("words", ["step 1 loss 2.0 ", "0.25 "])
def test_a_large_file_of_overlong_lines_is_named(tmp_path, words):
    write(tmp_path, {"gpt.txt": "begin\n" + f"{words * 80_000}\n" * 4})
    with pytest.raises(InputError, match=r"gpt\.txt has lines longer than"):
        snapshot(tmp_path)


def test_a_large_log_that_begins_and_ends_with_overlong_lines_is_read(tmp_path):
    long = "step 0 loss 3.0 " * 40_000 + "\n"
    write(tmp_path, {"gpt.txt": long + LOSS + long})
    run = snapshot(tmp_path)
    assert run.step == 2 and "lines longer than" in run.notices[0]
