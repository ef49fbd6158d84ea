"""A run as a worker sees it: everything decided, and nothing built yet."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from allsky.models.card import ModelCard
from allsky.models.folder import (
    Model,
    model_with,
    save_model,
    weightless_model,
)
from allsky.models.registered import NETWORKS
from allsky.objectives.base import Objective
from allsky.schedule import Batch
from allsky.store.feeds import Feed
from allsky.train.checkpoints import Checkpoint, Checkpoints
from allsky.train.cost import Cost
from allsky.train.engine import Engine
from allsky.train.events import Reporter, Started
from allsky.train.hardware import fit_to_hardware, free_memory_bytes
from allsky.train.initial import starting_model
from allsky.train.journal import journalled
from allsky.train.loop import Loop
from allsky.train.optimizer import Optimizer
from allsky.train.optimizer_settings import OptimizerSettings
from allsky.train.settings import ClusterSettings, TrainSettings
from allsky.train.width import weight_growth
from allsky.train.world import World
from allsky.train.zero import ZeroEngine

BatchStream = Callable[[Feed, range, int, int], Generator[list[Batch], None, None]]
"""Given a feed, steps, a rank and the number of ranks, yields that rank's batches step by step."""


def read_ahead(
    feed: Feed, steps: Sequence[int], rank: int, ranks: int
) -> Generator[list[Batch], None, None]:
    """The `BatchStream` that reads in this process, one step ahead."""
    with ThreadPoolExecutor(1) as reader:
        reads: Iterator[Any] = (reader.submit(feed.training, step, rank, ranks) for step in steps)
        upcoming = next(reads, None)
        while upcoming:
            current, upcoming = upcoming, next(reads, None)
            yield current.result()


@dataclass(frozen=True)
class Job:
    """Can be sent to workers, each of which calls `run`."""

    card: ModelCard
    objective: Objective
    feed: Feed
    steps: int
    train: TrainSettings
    optimizer: OptimizerSettings
    cluster: ClusterSettings
    checkpoints: Checkpoints
    journal: Path
    model_folder: Path
    """Where the trained model goes."""
    parent_folder: Path | None = None
    branch_points: Checkpoints | None = None
    """Shared by runs that differ only in length. Each leaves a checkpoint where its cooldown
    starts, and begins from the latest one before that."""
    pause_at: int | None = None
    """Stop after this step, to go on later."""
    networks: Mapping[str, Callable[..., Any]] = field(default_factory=NETWORKS.copy)

    def run(self, world: World, report: Reporter, stream: BatchStream = read_ahead) -> None:
        """Train from the latest checkpoint, or from the start, and save the model."""
        NETWORKS.update(self.networks)
        if world.rank == 0:
            report = journalled(report, self.journal)
        loop, first_step = self.start(world, report)
        if steps := range(first_step, self.pause_at or self.steps):
            with closing(stream(self.feed, steps, world.rank, world.size)) as batches:
                loop.run(batches, first_step, steps.stop)
        if world.rank == 0 and max(first_step, steps.stop) == self.steps:
            final = self._latest_checkpoint()
            assert final
            result = {"step": final.manifest.step, "val_loss": final.manifest.val_loss}
            weights = final.weights(weightless_model(self.card))
            card, prompts = self.card.model_copy(update=result), self.objective.prompts(self.feed)
            save_model(self.model_folder, card, weights, prompts)

    def start(self, world: World, report: Reporter) -> tuple[Loop, int]:
        """Build the loop, and say how many steps are already done."""
        checkpoint = self._latest_checkpoint()
        first_step = checkpoint.manifest.step if checkpoint else 0
        fit = fit_to_hardware(
            weightless_model(self.card),
            self.train,
            self.cluster,
            world,
            self.steps - first_step,
            free_memory_bytes(world),
            Cost(self).demand,
        )
        model = self._model(checkpoint).to(world.device)
        parameters = sum(parameter.numel() for parameter in model.parameters())
        growth = weight_growth(self.card, self.optimizer.base_width)
        optimizer = Optimizer(
            model, self.optimizer, world, fit.compute_type, self.train.batch_size, growth
        )
        if self.cluster.workers == 0:
            engine = Engine(model, optimizer, fit)
        else:
            engine = ZeroEngine(model, optimizer, fit, self.cluster)
        if checkpoint:
            checkpoint.restore(optimizer)

        setup = asdict(fit) | {
            "compute_type": str(fit.compute_type).removeprefix("torch."),
            "parameters": parameters,
            "device": world.device.type,
            "workers": world.size,
            "engine": "plain"
            if self.cluster.workers == 0
            else f"ZeRO-{self.cluster.stage(world.size)}",
        }
        report(Started(first_step, self.steps, setup))
        loop = Loop(
            engine=engine,
            objective=self.objective,
            feed=self.feed,
            settings=self.train,
            steps=self.steps,
            micro_batch_size=fit.micro_batch_size,
            checkpoints=self.checkpoints,
            report=report,
            branch_points=self.branch_points,
        )
        return loop, first_step

    def _latest_checkpoint(self) -> Checkpoint | None:
        found = [self.checkpoints.latest()]
        if self.branch_points:
            shared_steps = min(self.optimizer.cooldown_start(self.steps), self.steps - 1)
            found.append(self.branch_points.latest(shared_steps))
        return max(filter(None, found), key=lambda held: held.manifest.step, default=None)

    def _model(self, checkpoint: Checkpoint | None) -> Model:
        if checkpoint:
            weights = checkpoint.weights(weightless_model(self.card))
            return model_with(self.card, weights, checkpoint.folder)
        return starting_model(
            self.card, self.parent_folder, self.train.seed, self.optimizer.base_width
        )
