import pytest

from tests import logs
from tests.experiments import CRASH, TIME_LIMIT, joined, lines, loss_at, write

RESUMES = "Resumed from step 150\n"
SAVES, NAMES_IT = "saved checkpoint out/step150.pt\n", "resuming from out/step150.pt\n"


def printed(settings):
    return f"Namespace(epochs=3, {settings})\n" if settings else ""


def first(settings=None, save=""):
    return printed(settings) + lines(5, 150, 0) + save + lines(155, 170, 150) + CRASH


def second(settings=None, resume=RESUMES):
    return printed(settings) + resume + lines(155, 400, 1000)


@pytest.mark.parametrize(
    ("one", "other", "runs", "runs_if_named"),
    [
        ("seed=0", "seed=1", 2, 2),
        ("optim={'weight_decay': 0.1}", "optim={'weight_decay': 0.0}", 2, 2),
        ("dataset_name='wiki'", "dataset_name='books'", 2, 2),
        ("lora_rank=8", "lora_rank=16", 2, 2),
        ("batch_size=64", "batch_size=32", 2, 1),
        ("checkpoint_dir='a'", "checkpoint_dir='b'", 2, 1),
        ("kl_weight=4821", "kl_weight=4830", 2, 1),
        ("seed=0", None, 1, 1),
        ("seed=0", "seed=0, verbose=True", 1, 1),
        ("resume=False, ckpt_path=None", "resume=True, ckpt_path='last.ckpt'", 1, 1),
        ("init_from='scratch', start_step=0", "init_from='resume', start_step=150", 1, 1),
        ("master_port=1234, hostname='n1', job_id=1", "master_port=4321, hostname='n2', job_id=2", 1, 1),
        ("stop_at=170, max_time='01:00'", "stop_at=0, max_time='04:00'", 1, 1),
        ("tb='tb/run_4821', name='2026-09-30_23-10'", "tb='tb/run_4830', name='2026-10-01_03-15'", 1, 1),
        ("model='gpt2'", "model='out/step150.pt'", 2, 1),
    ],
)
def test_settings_that_differ_keep_jobs_apart(tmp_path, one, other, runs, runs_if_named):
    write(tmp_path / "a", {"slurm-4821.out": first(one), "slurm-4830.out": second(other)})
    write(tmp_path / "b", {"slurm-4821.out": first(one, SAVES), "slurm-4830.out": second(other, NAMES_IT)})
    assert [len(joined(tmp_path / each)) for each in "ab"] == [runs, runs_if_named]


@pytest.mark.parametrize(
    ("texts", "runs"),
    [
        pytest.param([first(), second()], 2, id="no evidence"),
        pytest.param([first("seed=0"), second("seed=1")], 2, id="other settings"),
        pytest.param([first("seed=0"), second("seed=0")], 1, id="equal settings"),
        pytest.param([first(save=SAVES), second(resume=NAMES_IT)], 1, id="named checkpoint"),
        pytest.param([lines(5, 170, 0, seed=1), lines(155, 400, 999, seed=1)], 1, id="repeated losses"),
    ],
)
def test_an_arrays_tasks_are_a_chain_only_on_evidence(tmp_path, texts, runs):
    write(tmp_path, {f"slurm-4821_{task}.out": text for task, text in enumerate(texts)})
    assert len(joined(tmp_path)) == runs


@pytest.mark.parametrize(
    ("names", "path", "runs"),
    [
        (["try_1.log", "try_2.log"], "runs/2/step_150.pt", 2),
        (["try_1.log", "try_2.log"], "exp02/checkpoint-150", 2),
        (["slurm-4821.out", "slurm-4830.out"], "/scratch/gpt_4830/last.pt", 2),
        (["try_1.log", "try_2.log"], "runs/1/step_150.pt", 1),
        (["try_1.log", "try_2.log"], "gpt2/llama-2b/epoch_2/model_2.pt", 1),
        (["slurm-149.out", "slurm-150.out"], "out/checkpoint-150", 1),
    ],
)
def test_a_job_that_resumes_from_a_folder_with_its_own_number_continues_no_other(tmp_path, names, path, runs):
    write(tmp_path, dict(zip(names, [first(), second(resume=f"resuming from {path}\n")], strict=True)))
    assert len(joined(tmp_path)) == runs


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(("seed", "runs"), [(0, 1), (5, 2)])
def test_a_job_without_a_step_is_no_link_if_its_settings_differ(tmp_path, is_last, seed, runs):
    files = {
        "gpt-4821.out": first("seed=0"),
        "gpt-4822.out": printed(f"seed={seed}") + RESUMES * is_last + CRASH,
    }
    write(tmp_path, files | ({} if is_last else {"gpt-4823.out": second("seed=0")}))
    assert len(joined(tmp_path)) == runs


def observed(folder, job, steps, done=0, **more):
    change = {"change": lambda rank, step: {"loss": round(loss_at(step + done, job), 4)}}
    began = logs.T0 + (job - 4821) * 1000
    more = {"argv": ["train.py"], "job_id": str(job), "began": began} | change | more
    logs.write_run(folder / f"train-{job}", ranks=1, steps=steps, **more)
    return folder / f"train-{job}"


@pytest.mark.parametrize("where", ["argv", "config", "output"])
@pytest.mark.parametrize(("seed", "runs"), [(0, 1), (5, 2)])
def test_an_observers_settings_are_compared(tmp_path, where, seed, runs):
    for job, own, steps in [(4821, 0, {"steps": 170}), (4822, seed, {"first": 151, "steps": 400})]:
        argv = ["train.py", *(["--seed", str(own)] if where == "argv" else [])]
        folder = observed(tmp_path, job, argv=argv, end="stopped", total_steps=400, **steps)
        if where == "config":
            logs.append(folder / "rank0.jsonl", logs.record("info", logs.T0, config={"seed": own}))
        write(folder, {"rank0.out": printed(f"seed={own}") * (where == "output")})
    assert len(joined(tmp_path)) == runs


@pytest.mark.parametrize(
    ("says", "counted_from", "total", "file"),
    [
        (RESUMES, 0, 250, "train-4822/rank0.out"),
        (RESUMES, 0, 400, "train-4822/rank0.out"),
        (RESUMES, 0, 250, "slurm-4822.out"),
        (RESUMES, 150, 250, "train-4822/rank0.out"),
        ("", 0, 250, "train-4822/rank0.out"),
    ],
)
def test_an_observed_script_that_resumes_by_itself_counts_on(tmp_path, says, counted_from, total, file):
    observed(tmp_path, 4821, 170, end="failed", total_steps=400)
    later = observed(tmp_path, 4822, 250, done=150, total_steps=total)
    logs.append(later / "rank0.jsonl", logs.record("checkpoint", logs.T0 + 1200, step=200, path="ck.pt"))
    text = lines(155, 400, seed=4822, counted_from=counted_from, total=400 - counted_from, more=" | acc 0.5")
    write(tmp_path, {file: says + text})
    run = logs.snapshot(tmp_path)
    assert (run.state, run.step, run.total_steps) == ("finished", 400, 400)
    assert (run.attempts, run.steps_lost) == (2, 20)
    assert [event.step for event in run.events if event.kind == "checkpoint"] == [350]
    assert logs.observe(tmp_path).run.attempts[-1].curve("acc").step[[0, -1]].tolist() == [155, 400]


def test_an_observed_fine_tune_stays_apart(tmp_path):
    observed(tmp_path, 4821, 170, end="failed", total_steps=400)
    later = observed(tmp_path, 4822, 250, done=150, total_steps=250)
    text = lines(155, 400, seed=4822, counted_from=150, total=250)
    write(later, {"rank0.out": "loaded checkpoint ckpt/step150\n" + text + TIME_LIMIT})
    assert len(joined(tmp_path)) == 2
