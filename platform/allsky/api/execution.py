"""Where a run trains: in this process, or on a cluster that has been found fit for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from allsky.api.progress import log
from allsky.files import location
from allsky.recipes.recipe import Recipe
from allsky.stopping import Stop, deferred_signals
from allsky.tracking.client import tracking_folders
from allsky.train.events import Reporter

if TYPE_CHECKING:
    from allsky.train.job import Job

Execute = Callable[["Job", Reporter], None]
_SHARE = "put {} in a bucket (s3:// or gs://), or on a disk that all nodes mount"


@contextmanager
def executor(recipe: Recipe) -> Iterator[Execute]:
    """Yields a function that runs a job to its end. On a signal it saves, and then exits."""
    if recipe.cluster.workers == 0:
        yield _in_process
        return
    from allsky.cluster.session import ray_session

    with ray_session():
        from allsky.cluster.resources import place

        placement = place(recipe.cluster)
        check_nodes = partial(_require_shared, recipe)
        check_nodes()

        def on_ray(job: "Job", report: Reporter) -> None:
            from allsky.cluster.elastic import run_elastically

            with deferred_signals() as stop:
                run_elastically(job, placement, report, stop, check_nodes)
            _exit_if_unfinished(job, stop)

        yield on_ray


def _in_process(job: "Job", report: Reporter) -> None:
    from allsky.train.world import World, local_device

    world = World(local_device(job.cluster.device))
    with deferred_signals(lambda: setattr(world.pulse, "stop_asked", True)) as stop:
        job.run(world, report)
    _exit_if_unfinished(job, stop)


def _exit_if_unfinished(job: "Job", stop: Stop) -> None:
    if not job.finished:
        step = max(job.checkpoints.steps(), default=0)
        log.info("Stopped at step %d. With run.name=%s it resumes.", step, job.card.name)
        stop.obey()


def _require_shared(recipe: Recipe) -> None:
    from allsky.cluster.sharing import require_shared

    assert recipe.run.storage
    read = {location(store): _SHARE.format("data.store") for store in recipe.data.stores}
    written = {location(recipe.run.storage): _SHARE.format("run.storage")}
    for folder in tracking_folders():
        written[folder] = "set MLFLOW_TRACKING_URI to a server, so that runs outlive this node"
    require_shared(read, written)
