"""Running a job on Ray Train workers, with their events relayed to the driver."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import ray.train
from ray.train.torch import TorchTrainer, get_device
from ray.util.queue import Queue

from allsky.cluster.data import stream_batches
from allsky.cluster.resources import Placement, take_threads
from allsky.errors import UserError
from allsky.train.events import Reporter
from allsky.train.job import BatchStream
from allsky.train.world import World

Work = Callable[[World, Reporter, BatchStream], None]
"""What every worker does, such as `Job.run`."""


def run_on_ray(
    work: Work, placement: Placement, report: Reporter, folder: Path, neighbours: int = 1
) -> None:
    """Train on the cluster that this process is connected to. Ray keeps its notes in `folder`.

    Only the driver reports, so workers need no route to the tracking database. `neighbours`
    is how many such runs share the cluster.
    """
    events = Queue(actor_options={"num_cpus": 0})
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    trainer = TorchTrainer(
        partial(_work, work, events, neighbours),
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
                    raise UserError(str(failure)) from None
            raise
        finally:
            events.put(None)
            relay.result()
            events.shutdown(force=True)


def _relay(events: Queue, report: Reporter) -> None:
    while (event := events.get()) is not None:
        report(event)


def _work(work: Work, events: Queue, neighbours: int) -> None:
    context = ray.train.get_context()
    world = World(
        get_device(),
        context.get_world_rank(),
        context.get_world_size(),
        context.get_local_world_size(),
    )
    take_threads(neighbours * world.local_size)
    work(world, events.put if world.rank == 0 else lambda _: None, stream_batches)
