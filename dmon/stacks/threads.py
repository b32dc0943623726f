"""Runs calls that may never return, as any read of a process or a file in disk wait may."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_until(deadline: float, call: Callable[[Item], Result], items: Sequence[Item]) -> list[Result | None]:
    """Calls at once for all items, and gives None for those that have not returned by that monotonic time.

    The threads are daemons. Those of a ThreadPoolExecutor would keep Python from exiting.
    """
    results: list[Result | None] = [None] * len(items)

    def run(index: int) -> None:
        results[index] = call(items[index])

    threads = [threading.Thread(target=run, args=(index,), daemon=True) for index in range(len(items))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return list(results)
