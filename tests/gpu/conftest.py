"""The GPU tests run on this machine's GPUs, or on simulated ones where it has none."""

import os
import subprocess
import sys

import pytest
import torch

from tests.harness import forked
from tests.harness.jobs import environment
from tests.simgpu import build


class RealGpus:
    simulated = False

    def __init__(self):
        told = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._names = told.split(",") if told else [str(index) for index in range(torch.cuda.device_count())]
        # In a process of its own, so that this one holds no context.
        command = [sys.executable, "-m", "tests.gpu.device"]
        self._cycles_per_s = subprocess.check_output(command, env=environment(), text=True).strip()

    def env(self, count, **settings):
        """The variables that give a job `count` GPUs. Settings are the simulator's, and skip the test."""
        if settings:
            self.need_simulator(", ".join(settings))
        if count > len(self._names):
            pytest.skip(f"needs {count} GPUs, and there are {len(self._names)}")
        visible = ",".join(self._names[:count])
        return {"CUDA_VISIBLE_DEVICES": visible, "TEST_GPU_CYCLES_PER_S": self._cycles_per_s}

    def need_simulator(self, what):
        pytest.skip(f"needs the simulator for {what}")


class SimulatedGpus:
    simulated = True

    def env(self, count, **settings):
        settings = {name: str(value) for name, value in settings.items()}
        return build.variables(count, environment()) | {"TEST_GPU_CYCLES_PER_S": "1e9"} | settings

    def need_simulator(self, what):
        pass


class GpuTrainer(forked.Trainer):
    """Gives a job `gpus` GPUs, by default one for each rank."""

    preamble = "from toy import *; from tests.gpu.device import *\n"

    def __init__(self, warm, folder, gpus):
        super().__init__(warm, folder)
        self._gpus = gpus

    def started(self, source, *args, ranks=2, gpus=None, env=None, **options):
        env = env or {}
        settings = {name: value for name, value in env.items() if name.startswith("SIM_")}
        env = self._gpus.env(ranks if gpus is None else gpus, **settings) | env
        return super().started(source, *args, ranks=ranks, env=env, **options)


@pytest.fixture(scope="session")
def gpus():
    if torch.cuda.device_count():
        return RealGpus()
    if reason := build.obstacle():
        pytest.skip(f"there is no GPU, and none can be simulated: {reason}")
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        os.environ.pop(name, None)
    return SimulatedGpus()


@pytest.fixture(scope="session")
def warm_gpu_process(gpus):
    with forked.warm_process(**gpus.env(1)) as process:
        yield process


@pytest.fixture
def train(warm_gpu_process, tmp_path, gpus):
    return GpuTrainer(warm_gpu_process, tmp_path, gpus)
