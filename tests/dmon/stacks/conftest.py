from tests.harness.conftest import train, warm_process

__all__ = ["train", "warm_process"]
