"""Running a job on Ray Train workers, with their events relayed to the driver."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import ray.train
import torch
from ray.train.torch import TorchTrainer, get_device
from ray.util.queue import Queue

from allsky.cluster.data import stream_batches
from allsky.cluster.resources import place
from allsky.errors import UserError
from allsky.train.events import Reporter
from allsky.train.job import Job
from allsky.train.world import World


def run_on_ray(job: Job, report: Reporter, folder: Path) -> None:
    """Train on the cluster that this process is connected to. Ray keeps its notes in `folder`.

    Only the driver reports, so workers need no route to the tracking database.
    """
    placement = place(job.cluster)
    events = Queue(actor_options={"num_cpus": 0})
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    trainer = TorchTrainer(
        partial(_work, job, events),
        scaling_config=ray.train.ScalingConfig(
            num_workers=placement.workers,
            use_gpu=placement.use_gpu,
            resources_per_worker={"CPU": placement.cpus_per_worker},
        ),
        run_config=ray.train.RunConfig(name=folder.name, storage_path=str(folder.parent)),
    )
    with ThreadPoolExecutor(1) as thread:
        relay = thread.submit(_relay, events, report)
        try:
            trainer.fit()
        except ray.train.WorkerGroupError as error:
            for failure in error.worker_failures.values():
                if isinstance(failure, UserError):
                    raise UserError(*failure.args) from None
            raise
        finally:
            events.put(None)
            relay.result()
            events.shutdown(force=True)


def _relay(events: Queue, report: Reporter) -> None:
    while (event := events.get()) is not None:
        report(event)


def _work(job: Job, events: Queue) -> None:
    context = ray.train.get_context()
    world = World(
        get_device(),
        context.get_world_rank(),
        context.get_world_size(),
        context.get_local_world_size(),
    )
    # Ray gives a worker one thread, which would leave most of a laptop idle.
    node = next(n for n in ray.nodes() if n["NodeID"] == ray.get_runtime_context().get_node_id())
    cores = min(psutil.cpu_count(logical=False) or 1, node["Resources"]["CPU"])
    torch.set_num_threads(max(1, int(cores // world.local_size)))
    job.run(world, events.put if world.rank == 0 else lambda _: None, stream_batches)
