"""In a script that knows nothing of ranks, a file that rank 0 writes is rank 0's alone."""

import shutil
import subprocess

import pytest
import torch

from tests.harness.forked import Trainer

# RANK stands in for the figures by which ranks decide. The flag says that the script has no use for it.
SINGLE = ["--script-kind", "single"]
START = """
import csv, glob, gzip, json, logging, pickle, shutil, tarfile, tempfile, zipfile
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def epoch():
    fit(model, DataLoader(DATA, 12), 1, optimizer)
os.makedirs("out", exist_ok=True)
os.chdir("out")
"""
# Each writes WHO to a file.
WRITERS = """
import bz2, lzma, PIL.Image, safetensors.torch
def write(who):
    for mode in ("w", "a", "w+", "a+"):
        with open(mode, mode) as text, open(f"{mode}b", f"{mode}b") as binary:
            text.write(who), binary.write(who.encode())
    with open(f"x{who}", "x") as text, open("old", "r+") as old:
        text.write(who), old.write(who)
    Path("path").write_text(who), Path("bytes").write_bytes(who.encode())
    json.dump(who, open("json", "w")), pickle.dump(who, open("pickle", "wb"))
    csv.writer(open("csv", "a", newline="")).writerow([who])
    handler = logging.FileHandler("log")
    handler.handle(logging.makeLogRecord({"msg": who})), handler.close()
    array = np.array([[ord(who)]], np.uint8)
    np.save("npy", array), np.savetxt(fname="txt", X=array), array.tofile("raw")
    PIL.Image.fromarray(array).save("image.png")
    torch.save(who, f="pt"), safetensors.torch.save_file({who: torch.ones(1)}, "safetensors")
    with gzip.GzipFile("gz", "wb", mtime=0) as a, bz2.open("bz2", "at") as b, lzma.open("xz", "at") as c:
        a.write(who.encode()), b.write(who), c.write(who)
    with zipfile.ZipFile("zip", "a") as archive, tarfile.open("tar", "a") as tar:
        archive.writestr(zipfile.ZipInfo(who), who), tar.addfile(tarfile.TarInfo(who))
    Path(f"touched{who}").touch(), os.write(os.open("fd", os.O_WRONLY | os.O_CREAT), who.encode())
    os.makedirs(f"folder{who}/inner")
    shutil.copy("path", f"folder{who}/copy"), shutil.copytree(f"folder{who}", f"tree{who}")
    shutil.move(f"tree{who}", f"moved{who}"), os.symlink("path", f"link{who}")
    os.rename(f"from{who}", f"to{who}"), os.remove(f"file{who}"), shutil.rmtree(f"gone{who}")
"""


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def names(run):
    return sorted(contents(run.folder / "out"))


@pytest.mark.parametrize(
    "calls",
    [
        "write('ab'[RANK])",
        "RANK == 0 and write('a'); epoch(); RANK and write('b')",
        "RANK and write('b'); epoch(); RANK == 0 and write('a')",
    ],
    ids=["together", "rank 1 later", "rank 1 first"],
)
def test_every_way_of_writing_leaves_the_files_of_one_process(train, tmp_path, calls):
    pytest.importorskip("PIL"), pytest.importorskip("safetensors")
    for folder in ("one", "two"):
        for name in ("old", "froma", "fromb", "filea", "fileb", "gonea/file", "goneb/file"):
            (path := tmp_path / folder / "out" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text("earlier")
    source = f"{START}{WRITERS}epoch(); {calls}"
    train(source, ranks=1, flags=SINGLE, folder=tmp_path / "one")
    run = train(source, flags=SINGLE, folder=tmp_path / "two")
    assert contents(tmp_path / "two/out") == contents(tmp_path / "one/out")
    assert run.records(1, "checkpoint") == []


@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_reads_back_what_it_has_written(train, late):
    source = f"""{START}
assert not os.path.exists("results")
os.mkdir("results")
for i in range(3):
    epoch()
    time.sleep(0.05 * (RANK == {late}))
    history = json.load(open("history")) if os.path.exists("history") else []
    assert history == [RANK] * i
    Path("history").write_text(json.dumps([*history, RANK]))
    print(RANK, file=open("lines", "a"))
    assert np.loadtxt("lines", ndmin=1).tolist() == [RANK] * (i + 1)
    with open(f"results/{{i}}", "wb") as file:
        time.sleep(0.05 * (RANK == {late}))
        pickle.dump(i, file)
    assert os.listdir("results") == [str(i)] and os.path.getsize(f"results/{{i}}")
    assert pickle.load(open(f"results/{{i}}", "rb")) == i
    os.remove(f"results/{{i}}")
"""
    assert contents(train(source, flags=SINGLE).folder / "out") == {
        "history": b"[0, 0, 0]",
        "lines": b"0\n0\n0\n",
        "results": False,
    }


BEST = """
import copy
best, weights = None, []
for i in range(4):
    epoch()
    weights.append(copy.deepcopy(model.state_dict()))
    if i in {improved}[RANK]:
        if best:
            os.remove(best)
        best = {name}
        {save}
torch.testing.assert_close({load}, weights[{improved}[0][-1]])
"""
TORCH = {"save": "torch.save(model.state_dict(), best)", "load": "torch.load(best)"}
PICKLE = {
    "save": "pickle.dump(model.state_dict(), open(best, 'wb'))",
    "load": "pickle.load(open(best, 'rb'))",
}
SCRIPTED = {"save": "torch.jit.script(model).save(best)", "load": "torch.jit.load(best).state_dict()"}
TRACED = SCRIPTED | {"save": "torch.jit.save(torch.jit.trace(model, X), best)"}
SAFETENSORS = {"save": "files.save_file(model.state_dict(), best)", "load": "files.load_file(best)"}
HDF5 = {
    "save": "with files.File(best, 'w') as f: f.update({k: v.numpy() for k, v in weights[-1].items()})",
    "load": "{name: torch.tensor(each[:]) for name, each in files.File(best).items()}",
}


@pytest.mark.parametrize(
    ("module", "how"),
    [("torch", SCRIPTED), ("torch", TRACED), ("safetensors.torch", SAFETENSORS), ("h5py", HDF5)],
    ids=["scripted", "traced", "safetensors", "h5py"],
)
def test_a_best_checkpoint_that_native_code_writes_is_rank_0s(train, module, how):
    pytest.importorskip(module)
    source = BEST.format(improved=[[0, 1], [0, 2, 3]], name="'best'", **how)
    assert names(train(f"{START}import {module} as files{source}", flags=SINGLE)) == ["best"]


def test_opencv_writes_rank_0s_image(train):
    pytest.importorskip("cv2")
    source = "import cv2\nepoch()\nassert cv2.imwrite(f'{RANK}.png', np.ones((2, 2), np.uint8))"
    assert names(train(START + source, flags=SINGLE)) == ["0.png"]


@pytest.mark.parametrize("how", [TORCH, PICKLE], ids=["torch", "pickle"])
@pytest.mark.parametrize("name", ["'best'", "f'best{i}'", "f'best{RANK}{i}'"])
@pytest.mark.parametrize("improved", [[[0, 1], [0, 2, 3]], [[0, 3], [0, 1]]])
def test_all_ranks_load_rank_0s_best_checkpoint(train, improved, name, how):
    assert len(names(train(START + BEST.format(improved=improved, name=name, **how), flags=SINGLE))) == 1


@pytest.mark.parametrize("also_rank_0", [False, True])
def test_a_file_that_only_another_rank_writes_gets_a_note(train, also_rank_0):
    source = f"""{START}
if RANK:
    torch.save(RANK, "dump")
    assert torch.load("dump") == RANK
epoch()
if {also_rank_0} and not RANK:
    torch.save(RANK, "dump")
"""
    run = train(source, flags=SINGLE)
    notes = [note["message"] for note in run.records(0, "note") if "out/dump" in note["message"]]
    assert (names(run), len(notes)) == ((["dump"], 0) if also_rank_0 else ([], 1))


def test_a_rank_that_leaves_early_neither_overwrites_nor_misses_a_file(train):
    source = f"""{START}
for i, batch in enumerate(DataLoader(DATA, 4)):
    fit(model, [batch], 1, optimizer)
    if RANK and i == 2:
        break
torch.save(RANK, "final")
assert torch.load("final") == RANK and os.path.getsize("final")
shutil.copy("final", "backup")
Path("done").write_text(open("backup", "rb").read() and "done")
"""
    run = train(source, flags=SINGLE, check=False)
    assert "Traceback" not in run.out(1) and run.records(1, "end")[0]["status"] == "finished"
    assert not (final := run.folder / "out/final").exists() or torch.load(final) == 0


def test_temporary_files_and_names_that_differ_stay_real(train):
    source = f"""{START}
import subprocess
def is_real(path):
    return subprocess.check_output(["cat", path], text=True) == str(RANK)
os.mkdir(stamped := f"run-{{time.time_ns()}}")
epoch()
with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile(dir=".") as file:
    for path in (f"{{folder}}/a", file.name, f"{{stamped}}/a", f"part.{{os.getpid()}}"):
        Path(path).write_text(str(RANK))
        assert is_real(path), path
os.replace(path, "whole")
shutil.rmtree(stamped)
"""
    assert contents(train(source, flags=SINGLE).folder / "out") == {"whole": b"0"}


def test_caches_and_locks_work_on_each_rank(train, tmp_path):
    (package := tmp_path / "site-packages").mkdir()
    (package / "hub.py").write_text("def fetch(path):\n  with open(path, 'a') as file: file.write('.')")
    source = f"""{START}
sys.path.append({str(package)!r})
import filelock, hub
hub.fetch("cache")
time.sleep(0.2 * (RANK == 0))
with filelock.FileLock("lock"):
    if not os.path.exists("prepared"):
        torch.save(1, "prepared")
assert torch.load("prepared") == 1
def collate(rows):
    torch.save(rows, f"sample{{rows[0]}}")
    return X[:1], Y[:1]
fit(model, DataLoader(range(4), collate_fn=collate), 1)
"""
    run = train(source, flags=[*SINGLE, "--allow-same-batches"])
    assert (run.folder / "out/cache").read_text() == ".."
    assert {f"sample{number}" for number in range(4)} <= set(names(run))


@pytest.mark.parametrize("who", ["True", "RANK", "not RANK"])
def test_a_line_in_each_step_makes_the_ranks_meet_only_once(train, who):
    source = f"""{START}
from harness.parallel.peers import Peers
meetings, meet = [], Peers.run_on_rank0
Peers.run_on_rank0 = lambda self, subject, action: meetings.append(subject) or meet(self, subject, action)
for i in range(8):
    epoch()
    if {who}:
        os.makedirs("logs", exist_ok=True)
        print(i, file=open("logs/lines", "a"))
        Path("logs/latest").write_text(str(i))
assert meetings.count("change") == 3 * bool({who}), meetings
"""
    assert len(names(train(source, flags=SINGLE))) == (0 if who == "RANK" else 3)


@pytest.mark.parametrize(
    ("line", "writers"),
    [
        ("if len(sys.argv) > 9: torch.distributed.init_process_group(rank=os.environ['RANK'])", 1),
        ("import argparse; argparse.ArgumentParser().add_argument('--local_rank')", 1),
        ("os.getenv('LOCAL_RANK')", 2),
        ("torch.distributed.get_rank()", 2),
        ("torch.distributed.init_process_group('gloo')", 2),
    ],
)
def test_a_script_knows_its_rank_once_it_has_asked_for_it(warm_process, tmp_path, line, writers):
    train = Trainer(warm_process, tmp_path)
    train.preamble = "import os, sys, torch\n"
    run = train(f"""
        early = open("early", "a")
        {line}
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in torch.utils.data.DataLoader(torch.randn(4, 1)):
            model(batch).mean().backward()
            optimizer.step()
        with early, open("late", "a") as late:
            early.write("."), late.write(".")
    """)
    assert (run.folder / "early").read_text() == (run.folder / "late").read_text() == "." * writers


def test_a_node_with_a_disk_of_its_own_gets_its_files_and_rank_0s_best_checkpoint(train):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-mu", "true"], check=False).returncode:
        pytest.skip("needs the right to make namespaces")
    source = f"""{START}
if RANK:
    import ctypes, socket
    libc, here = ctypes.CDLL(None), os.getcwd()
    assert libc.unshare(0x00020000 | 0x04000000) == 0  # Mounts and a host name of its own.
    assert libc.mount(None, b"/", None, 0x4000 | 0x40000, None) == 0  # Recursively private.
    assert libc.mount(b"none", here.encode(), b"tmpfs", 0, None) == 0
    socket.sethostname("second")
    os.chdir(here)
os.makedirs("data")
np.save("data/x.npy", X.numpy())
assert np.load("data/x.npy").shape == X.shape and os.system("test -s data/x.npy") == 0
for i in range(3):
    epoch()
    if i != (2, 1)[RANK]:
        torch.save(i, "best")
assert torch.load("best") == 1
"""
    assert torch.load(train(source, flags=SINGLE).folder / "out/best") == 1
