"""Compares the ranks' GPUs, and so chooses between NCCL and gloo."""

import json
import socket
from collections import Counter
from dataclasses import asdict, dataclass

import torch

from harness.context import RankContext
from harness.errors import Refusal, notify
from harness.parallel.gpu.devices import Devices


@dataclass(frozen=True)
class RankGpus:
    """What a rank tells the others."""

    host: str
    # Those that it computes on, by names that are the same in every process.
    used: list[str]
    # How many its launcher gave it to choose from.
    given: int
    is_mig: bool


class BackendChoice:
    """Every rank asks at the same points, and all get the same answers."""

    def __init__(self, context: RankContext, devices: Devices) -> None:
        self._context, self._rank, self._devices = context, context.config.rank, devices
        self._asked: Counter[str] = Counter()
        self._has_told = False

    def can_use_nccl(self, purpose: str, gpus: list[torch.device]) -> bool:
        """Raises Refusal if ranks share a GPU although there are enough for all."""
        self._asked[purpose] += 1
        ranks = self._exchange(f"gpus/{purpose}/{self._asked[purpose]}", gpus)
        obstacle = _obstacle(ranks)
        if obstacle and self._rank.rank == 0 and not self._has_told:
            self._has_told = True
            notify(f"warning: using gloo, which is much slower than NCCL, because {obstacle}.")
        return obstacle is None

    def _exchange(self, key: str, gpus: list[torch.device]) -> list[RankGpus]:
        properties = [torch.cuda.get_device_properties(gpu.index) for gpu in gpus]
        # Some AMD GPUs have no UUID of their own, and an older torch gives no PCI address.
        fields = ("uuid", "pci_domain_id", "pci_bus_id", "pci_device_id")
        used = [" ".join(str(getattr(each, field, "")) for field in fields) for each in properties]
        is_mig = any("MIG" in each.name for each in properties)
        own, store = (
            RankGpus(socket.gethostname(), used, len(self._devices.given), is_mig),
            self._context.store,
        )
        store.set(f"{key}/{self._rank.rank}", json.dumps(asdict(own)))
        values = store.multi_get([f"{key}/{rank}" for rank in range(self._rank.world_size)])
        return [RankGpus(**json.loads(bytes(value))) for value in values]


def _obstacle(ranks: list[RankGpus]) -> str | None:
    users: dict[tuple[str, str], int] = {}
    for rank, each in enumerate(ranks):
        for gpu in each.used:
            if (first := users.setdefault((each.host, gpu), rank)) != rank:
                return _sharing(first, rank, [other for other in ranks if other.host == each.host])
    if without := [rank for rank, each in enumerate(ranks) if not each.used]:
        raise Refusal(
            f"rank {without[0]} on {ranks[without[0]].host} trains on the CPU and others on GPUs. Check that "
            "host's driver and CUDA_VISIBLE_DEVICES."
        )
    if max(Counter(each.host for each in ranks if each.is_mig).values(), default=0) > 1:
        return "NCCL does not support MIG instances"
    return None if torch.distributed.is_nccl_available() else "this torch was built without NCCL"


def _sharing(first: int, second: int, on_host: list[RankGpus]) -> str:
    """Starting more ranks on a host than it has GPUs is the way to ask for sharing."""
    host = on_host[0].host
    count = max(len({gpu for each in on_host for gpu in each.used}), *(each.given for each in on_host))
    if len(on_host) > count:
        gpus = "1 GPU" if count == 1 else f"{count} GPUs"
        return f"{len(on_host)} ranks on {host} share {gpus}, and NCCL needs one for each"
    if (most := max(len(each.used) for each in on_host)) > 1:
        raise Refusal(
            f"the script spreads its model over {most} GPUs, so ranks {first} and {second} on {host} would "
            "share one. Run it with --nproc 1, or put the model on one GPU."
        )
    raise Refusal(
        f"ranks {first} and {second} on {host} are on the same GPU, although there are {count}. Name the "
        'device "cuda" and leave CUDA_VISIBLE_DEVICES unset in the script, or start each rank with a '
        "CUDA_VISIBLE_DEVICES of its own."
    )
