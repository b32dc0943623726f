import pytest

from tests.harness import forked


class UnrankedTrainer(forked.Trainer):
    """Its scripts show the harness no sign of ranks. Their WHO stands for what a rank's batches decide."""

    def script(self, folder, source):
        path, toy = super().script(folder, source), folder / "toy.py"
        text = toy.read_text().replace('"RANK"', '"rank".upper()').replace("RANK", "WHO")
        # The harness does not see FileIO, or rank 0 would be the only writer.
        direct = 'io.FileIO(f"result{WHO}.bin", "w").write('
        toy.write_text(text.replace('Path(f"result{WHO}.bin").write_bytes(', direct))
        return path


@pytest.fixture
def train(warm_process, tmp_path):
    return UnrankedTrainer(warm_process, tmp_path)
