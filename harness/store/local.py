"""The store of a one-rank job's launcher, which shares it with nobody and so need not import torch."""


class LocalStore:
    """The methods of `torch.distributed.Store` that a launcher calls."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else value

    def get(self, key: str) -> bytes:
        return self._values[key]

    def add(self, key: str, amount: int) -> int:
        self.set(key, str(int(self._values.get(key, 0)) + amount))
        return int(self.get(key))

    def compare_set(self, key: str, expected: str, value: str) -> None:
        if self._values.get(key, b"") == expected.encode():
            self.set(key, value)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def delete_key(self, key: str) -> None:
        del self._values[key]
