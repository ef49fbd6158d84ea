"""Fitting a request to what a cluster has, so that no run waits for what will never come."""

import math
import time
from dataclasses import dataclass

import psutil
import ray

from allsky.errors import UserError
from allsky.train.settings import ClusterSettings

_LEAST_CPUS_PER_WORKER = 0.25


@dataclass(frozen=True)
class Placement:
    workers: int
    use_gpu: bool
    cpus_per_worker: float


def take_threads(sharers: int) -> None:
    """Ray gives a worker one thread, which would leave most of a laptop idle."""
    import torch

    node = next(n for n in ray.nodes() if n["NodeID"] == ray.get_runtime_context().get_node_id())
    cores = min(psutil.cpu_count(logical=False) or 1, node["Resources"].get("CPU", 1))
    torch.set_num_threads(max(1, int(cores // sharers)))


def place(settings: ClusterSettings, spare_cpus: float = 0) -> Placement:
    """Wait a bounded time for room for the workers, and give each its share of the CPUs."""
    total = ray.cluster_resources()
    gpus, cpus = int(total.get("GPU", 0)), total.get("CPU", 0) - spare_cpus
    use_gpu = settings.device == "gpu" or (settings.device == "auto" and gpus > 0)
    workers = settings.workers or (max(1, gpus) if use_gpu else 1)
    if use_gpu and workers > gpus:
        raise UserError(
            f"The run asks for {workers} GPU workers, and the cluster has {gpus} GPUs. "
            "Lower cluster.workers, add GPUs, or set cluster.device=cpu."
        )
    if workers * _LEAST_CPUS_PER_WORKER > cpus:
        raise UserError(
            f"The run asks for {workers} workers, and the cluster's {cpus:g} CPUs hold at most "
            f"{int(cpus / _LEAST_CPUS_PER_WORKER)}. Lower cluster.workers, or add CPUs."
        )
    deadline_s = time.monotonic() + settings.start_timeout_s
    while True:
        free = ray.available_resources()
        for share in (1, 0.5, _LEAST_CPUS_PER_WORKER):
            enough_gpus = not use_gpu or free.get("GPU", 0) >= workers
            if enough_gpus and math.floor((free.get("CPU", 0) - spare_cpus) / share) >= workers:
                return Placement(workers, use_gpu, share)
        if time.monotonic() > deadline_s:
            raise UserError(
                f"After {settings.start_timeout_s:g} s, other jobs still hold what {workers} "
                f"workers need: {free.get('CPU', 0):g} of {cpus:g} CPUs and "
                f"{free.get('GPU', 0):g} of {gpus} GPUs are free. Try later, lower "
                "cluster.workers, or raise cluster.start_timeout_s."
            )
        time.sleep(0.5)
