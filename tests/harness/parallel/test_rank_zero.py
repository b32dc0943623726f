"""Downloads and experiment trackers run once for the job."""

import pytest


def test_a_data_set_that_downloads_itself_does_so_on_one_rank(train):
    run = train("""
        class Digits(torch.utils.data.Dataset):
            def __init__(self, root, download=False):
                if download and not os.path.exists(root):
                    with open("downloads", "a") as log:
                        print(RANK, file=log)
                    Path(root).write_text("ha")
                    time.sleep(0.3)
                    Path(root).write_text("half and half")
                self.text = Path(root).read_text()

        class MoreDigits(Digits):
            def __init__(self, root, download=True):
                super().__init__(root, download=download)

        assert Digits("a", download=True).text == MoreDigits("b").text == "half and half"
    """)
    assert (run.folder / "downloads").read_text() == "0\n0\n"


def test_a_data_sets_other_base_still_hears_of_its_subclasses(train):
    run = train("""
        from typing import Generic, TypeVar
        T, registry = TypeVar("T"), []
        class Registered(Generic[T]):
            def __init_subclass__(cls, name):
                super().__init_subclass__()
                registry.append(name)
        class Digits(torch.utils.data.Dataset[T], Registered[T], name="digits"): pass
        report(registry=registry)
    """)
    assert run.result()["registry"] == ["digits"]


def test_a_download_by_hand_is_fetched_and_unpacked_once(train, tmp_path):
    (tmp_path / "words.txt").write_text("some words")
    archive = tmp_path / "words.zip"
    run = train(f"""
        import urllib.request, zipfile
        if RANK == 0:
            with zipfile.ZipFile({str(archive)!r}, "w") as archive:
                archive.write({str(tmp_path / "words.txt")!r}, "words.txt")
        missing = not os.path.exists("data")
        torch.distributed.barrier()
        if missing:
            os.makedirs("data")
            urllib.request.urlretrieve({archive.as_uri()!r}, "data/words.zip", lambda *_: print("fetching"))
            zipfile.ZipFile("data/words.zip").extractall("data")
        assert Path("data/words.txt").read_text() == "some words"
    """)
    assert "fetching" in run.out(0) and "fetching" not in run.out(1)


def test_tensorboard_gets_one_run(train):
    pytest.importorskip("tensorboard")
    run = train("""
        from torch.utils.tensorboard import SummaryWriter
        with SummaryWriter("board") as writer:
            writer.add_scalar("loss", 1.0, 1)
    """)
    assert len(list((run.folder / "board").iterdir())) == 1


def test_wandb_is_switched_off_above_rank_0_unless_the_script_is_distributed_itself(train):
    run = train("""
        before = os.environ.get("WANDB_MODE")
        torch.distributed.init_process_group("gloo")
        report(modes=[before, os.environ.get("WANDB_MODE")])
    """)
    assert [result["modes"] for result in run.results()] == [[None, None], ["disabled", None]]
