"""Describes a set of equal workers, and the ways to divide their resources."""

import math
from dataclasses import dataclass, replace

MAX_WORKERS_PER_GPU = 4
GPU_RESOLUTION = 10_000  # Ray counts resources in ten-thousandths
MIN_CPUS_PER_GPU_WORKER = 2  # fewer can't load batches as fast as the GPU consumes them


@dataclass(frozen=True)
class WorkerSpec:
    """The number and size of workers. `plan.json` stores these fields.

    Attributes:
        count: The number of workers.
        cpus: The CPUs of each worker.
        gpus: The GPUs of each worker: 0, 1, or a fraction when workers share a GPU.
        memory: The bytes that Ray allows each worker, which respects a container's limit. 0 means unknown.
        world_size: How many workers train one model together with DDP.
        autoscales: Whether an autoscaler starts the workers' nodes on demand.
    """

    count: int
    cpus: int
    gpus: float
    memory: int
    world_size: int = 1
    autoscales: bool = False

    @property
    def resources(self) -> dict[str, float]:
        """One worker's resources, in Ray's format."""
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})

    @property
    def max_count(self) -> int:
        """The number of workers if each had one GPU or, without GPUs, one CPU."""
        return self.count * (1 if self.gpus else self.cpus)

    @property
    def max_workers_per_gpu(self) -> int:
        """The number of workers that can share the GPU and the CPUs of one of these."""
        return max(min(MAX_WORKERS_PER_GPU, self.cpus // MIN_CPUS_PER_GPU_WORKER), 1) if self.gpus else 1

    def split_cpus(self, min_count: int) -> WorkerSpec:
        """Give each worker fewer CPUs, until there are at least `min_count` workers."""
        cpus = next(cpus for cpus in range(self.cpus, 0, -1) if self.count * (self.cpus // cpus) >= min_count)
        return replace(self, count=self.count * (self.cpus // cpus), cpus=cpus)

    def share_gpus(self, count_per_gpu: int) -> WorkerSpec:
        """Put `count_per_gpu` workers on each GPU, for work that is too small to keep one busy."""
        if count_per_gpu == 1:
            return self
        gpus = math.floor(GPU_RESOLUTION * self.gpus / count_per_gpu) / GPU_RESOLUTION
        return replace(self, count=self.count * count_per_gpu, cpus=self.cpus // count_per_gpu, gpus=gpus)


def divide_workers(workers: WorkerSpec, search_count: int, world_size: int) -> tuple[int, WorkerSpec]:
    """Return how many searches run at once, and the workers of each, which hold `world_size` DDP ranks."""
    min_count = math.ceil(world_size / replace(workers, count=1).max_count)
    concurrency = max(min(search_count, workers.count // min_count), 1)
    return concurrency, replace(workers, count=workers.count // concurrency)
