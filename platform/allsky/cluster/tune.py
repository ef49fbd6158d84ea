"""Running many trials on Ray Tune, on processes that stay warm from one trial to the next."""

import io
import logging
import math
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import ray
from ray import tune

from allsky.cluster.resources import Placement, capacity, place, take_threads
from allsky.cluster.session import environment
from allsky.cluster.sharing import require_shared
from allsky.train.settings import ClusterSettings

if TYPE_CHECKING:
    from allsky.cluster.worker import Work

Values = dict[str, Any]

_QUIET_TUNE = {
    # Results are in the study's own files, and Ctrl-C should end it as it ends any command.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_GLOBAL_CHECKPOINT_S": "100000",
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
}
# A trial that only drives a TorchTrainer must ask for something.
_DRIVER_CPUS = 0.001


@dataclass(frozen=True)
class Bench:
    """So many slots, each with room for one trial's workers."""

    placement: Placement
    slots: int
    in_place: bool
    """Whether a trial trains in its own process, as one worker with nothing to shard can."""
    folder: Path
    settings: ClusterSettings

    @classmethod
    def fitted(cls, settings: ClusterSettings, most: int, folder: Path) -> Self:
        """Refuses a trial that the cluster could never hold."""
        workers = settings.workers or 1
        in_place = workers == 1 and settings.stage(workers) == 0
        placement = place(
            settings.model_copy(update={"workers": workers, "min_workers": None}),
            spare_cpus=0 if in_place else most * _DRIVER_CPUS,
        )
        require_shared(
            {}, {folder.parent: "put a study's run.storage on a disk that all nodes mount"}
        )
        total = capacity()
        room = total["CPU"] / (workers * placement.cpus_per_worker + (not in_place) * _DRIVER_CPUS)
        if placement.use_gpu:
            room = min(room, total["GPU"] / workers)
        return cls(placement, max(1, min(most, math.floor(room))), in_place, folder, settings)

    def take_threads(self) -> None:
        take_threads(self.slots)

    def train(self, work: "Work") -> None:
        from allsky.cluster.trainer import run_on_ray

        run_on_ray(work, self.placement, self.settings, lambda event: None, neighbours=self.slots)

    def run_all(self, trials: Sequence[Callable[[], None]]) -> dict[int, Exception]:
        """Each runs to its end, in the order given. Returns the errors of any that failed."""
        stored = ray.put(ray.cloudpickle.dumps(list(trials)))

        def run(values: Values) -> None:
            ray.cloudpickle.loads(ray.get(values["trials"][0]))[values["number"]]()

        space = {"number": tune.grid_search(list(range(len(trials)))), "trials": [stored]}
        return {
            result.config["number"]: result.error
            for result in self._fit(run, space)
            if result.error
        }

    def search(
        self,
        climb: Callable[[Values], Iterator[float]],
        domains: Mapping[str, Any],
        *,
        ended: Sequence[tuple[Values, float]],
        again: Sequence[Values],
        count: int,
        rungs: int,
        reduction: int,
        seed: int,
        on_start: Callable[[Values], None],
        on_stop: Callable[[Values, int, float], None],
    ) -> list[Exception]:
        """`climb` yields a trial's loss at each rung. `again` are tried first, within `count`."""
        import optuna
        from ray.tune.schedulers import ASHAScheduler
        from ray.tune.search.optuna import OptunaSearch

        # Optuna takes only plain values as choices, so it is given their places.
        def decoded(proposal: Values) -> Values:
            return {
                k: d[proposal[k]] if isinstance(d, list) else proposal[k]
                for k, d in domains.items()
            }

        def encoded(values: Values) -> Values:
            return {
                k: d.index(values[k]) if isinstance(d, list) else values[k]
                for k, d in domains.items()
            }

        def run(proposal: Values) -> None:
            for rung, loss in enumerate(climb(decoded(proposal))):
                tune.report({"loss": loss, "rung": rung + 1, "effort": reduction**rung})

        class Notes(tune.Callback):
            def on_trial_start(self, iteration: int, trials: list, trial: Any, **_: Any) -> None:
                if not trial.num_failures:
                    on_start(decoded(trial.config))

            def on_trial_complete(self, iteration: int, trials: list, trial: Any, **_: Any) -> None:
                on_stop(decoded(trial.config), trial.last_result["rung"], trial.last_result["loss"])

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        space = {key: _distribution(domain) for key, domain in domains.items()}
        searcher = OptunaSearch(space, "loss", "min", [encoded(v) for v in again], seed=seed)
        for values, loss in ended:
            searcher.add_evaluated_point(encoded(values), loss)
        scheduler = ASHAScheduler(
            "effort",
            "loss",
            "min",
            max_t=reduction**rungs,
            grace_period=1,
            reduction_factor=reduction,
        )
        options = {"search_alg": searcher, "scheduler": scheduler, "num_samples": count}
        return self._fit(run, {}, [Notes()], **options).errors

    def _fit(
        self,
        run: Callable[[Values], None],
        space: Values,
        callbacks: list | None = None,
        **options: Any,
    ) -> Any:
        resources = {"CPU": _DRIVER_CPUS}
        if self.in_place:
            resources = {"CPU": self.placement.cpus_per_worker, "GPU": int(self.placement.use_gpu)}
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        shutil.rmtree(self.folder, ignore_errors=True)
        # Tune prints a line for each trial, however quiet it is told to be.
        with (
            environment(_QUIET_TUNE),
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
        ):
            return tune.Tuner(
                tune.with_resources(run, resources),
                param_space=space,
                tune_config=tune.TuneConfig(
                    max_concurrent_trials=self.slots, reuse_actors=True, **options
                ),
                run_config=tune.RunConfig(
                    name=self.folder.name,
                    storage_path=str(self.folder.parent),
                    failure_config=tune.FailureConfig(max_failures=1),
                    callbacks=callbacks,
                    verbose=0,
                ),
            ).fit()


def _distribution(domain: Any) -> Any:
    from optuna import distributions

    if isinstance(domain, list):
        return distributions.CategoricalDistribution(range(len(domain)))
    kind = distributions.IntDistribution if domain.whole else distributions.FloatDistribution
    return kind(domain.low, domain.high, log=domain.logarithmic)
