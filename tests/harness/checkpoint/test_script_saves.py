"""A checkpoint is written once, whole, and with nothing of the harness in it."""

import pytest
import torch

TRAINED = """
import shutil
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def epoch():
    fit(model, DataLoader(DATA, 12), 1, optimizer)
epoch()
"""


def files(run):
    given = ("toy.py", "train.py", "logs", "__pycache__")
    return sorted(path.name for path in run.folder.iterdir() if path.name not in given)


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize(
    "save", ["torch.save({}, 'm.pt')", "with open('m.pt', 'wb') as f: torch.save({}, f)"]
)
def test_rank_0_writes_and_every_rank_can_load_at_once(train, save, late):
    run = train(f"""{TRAINED}
time.sleep(0.3 * (RANK == {late}))
{save.format("{'by': RANK}")}
assert torch.load('m.pt') == {{'by': 0}}
""")
    assert files(run) == ["m.pt"] and run.records(1, "checkpoint") == []
    (record,) = run.records(0, "checkpoint")
    assert (record["step"], record["path"]) == (2, str(run.folder / "m.pt"))


@pytest.mark.parametrize("saver", [0, 1])
@pytest.mark.parametrize("then", ["epoch()", "torch.distributed.barrier()", "pass"])
def test_a_save_on_one_rank_only_is_kept_and_nobody_hangs(train, saver, then):
    run = train(
        f"{TRAINED}torch.distributed.get_rank()\nif RANK == {saver}: torch.save(RANK, 'm.pt')\n{then}"
    )
    assert torch.load(run.folder / "m.pt") == saver


def test_a_path_for_each_rank_keeps_every_shard(train):
    run = train(TRAINED + "torch.save(RANK, f'{RANK}.pt'); assert torch.load(f'{RANK}.pt') == RANK")
    assert files(run) == ["0.pt", "1.pt"]


def test_the_script_may_rename_copy_and_remove_checkpoints(train):
    run = train(f"""{TRAINED}
for i in range(4):
    epoch()
    time.sleep(0.05 * (RANK == i % 2))
    torch.save(i, 'draft.tmp')
    os.replace('draft.tmp', f'{{i}}.pt')
    shutil.copyfile(f'{{i}}.pt', 'best.bin')
    assert torch.load(f'{{i}}.pt') == torch.load('best.bin') == i
    if i:
        Path(f'{{i - 1}}.pt').unlink()
""")
    assert files(run) == ["3.pt", "best.bin"]


def test_a_script_may_sync_and_rename_an_open_file(train):
    run = train(f"""{TRAINED}
with open('m.tmp', 'wb') as f:
    torch.save(7, f)
    f.flush()
    os.fsync(f.fileno())
os.rename('m.tmp', 'm.pt')
torch.save(8, open('unclosed.pt', 'wb'))
assert (torch.load('m.pt'), torch.load('unclosed.pt')) == (7, 8)
""")
    assert files(run) == ["m.pt", "unclosed.pt"]


def test_a_whole_model_and_its_optimizer_hold_nothing_of_the_harness(train):
    run = train(TRAINED + "torch.save([model, optimizer, DataLoader(DATA)], 'm.pt'); report(model)")
    assert b"harness" not in (run.folder / "m.pt").read_bytes()
    model, *_ = torch.load(run.folder / "m.pt", weights_only=False)
    torch.testing.assert_close([p.data for p in model.parameters()], run.result(1)["weights"])


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("target", ["'m.pt'", "open('m.pt', 'wb')"])
def test_a_kill_in_mid_save_leaves_the_old_checkpoint_whole(train, target, ranks):
    source = f"""{TRAINED}
class Fatal:
    def __reduce__(self):
        os.kill(os.getpid(), 9)
torch.save('old', 'm.pt')
torch.save([X, Fatal()], {target})
"""
    run = train(source, ranks=ranks, check=False)
    assert run.code == -9 and torch.load(run.folder / "m.pt") == "old"


def test_a_restart_clears_what_a_kill_left(train, tmp_path):
    fatal = "class Fatal:\n  def __reduce__(self): os.kill(os.getpid(), 9)\ntorch.save(Fatal(), '1.pt')"
    assert len(files(train(fatal, ranks=1, check=False, folder=tmp_path))) == 1
    assert files(train("torch.save(0, '2.pt')", ranks=1, folder=tmp_path)) == ["2.pt"]


def test_other_binary_files_are_written_as_ever(train):
    run = train("""
        import gzip, pickle
        class Writer:
            opener = open
        with Writer().opener("a.bin", "wb") as a, gzip.open("b.gz", "wb") as b:
            pickle.dump(a.name, a)
            b.write(b"b")
        np.save(open("c.npy", "wb"), np.arange(3))
        assert pickle.loads(Path("a.bin").read_bytes()) == "a.bin" and gzip.open("b.gz").read() == b"b"
        never_closed = open("d.bin", "wb")
        never_closed.write(b"d")
    """)
    assert files(run) == ["a.bin", "b.gz", "c.npy", "d.bin"] and (run.folder / "d.bin").read_bytes() == b"d"


def test_a_save_that_fails_raises_on_every_rank_and_leaves_nothing(train):
    run = train(f"""{TRAINED}
for what, where in [(lambda: 0, 'm.pt'), (0, 'nowhere/m.pt')]:
    try:
        torch.save(what, where)
    except Exception:
        print('raised')
""")
    assert run.output.count("raised") == 4 and files(run) == []


def test_a_link_and_a_files_mode_survive_a_save(train):
    source = """
        torch.save(0, 'real.pt'); os.chmod('real.pt', 0o640); os.symlink('real.pt', 'link.pt')
        torch.save(1, 'link.pt'); torch.save(1, os.devnull)
    """
    real = train(source, ranks=1).folder / "real.pt"
    assert torch.load(real) == 1 and real.stat().st_mode & 0o777 == 0o640
