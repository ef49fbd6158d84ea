"""The one training loop. It needs neither Ray nor MLflow."""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from allsky.errors import Diverged
from allsky.objectives.base import Example, Objective
from allsky.pictures import Picture
from allsky.schedule import Batch, select
from allsky.store.feeds import Feed
from allsky.train.checkpoints import Checkpoints
from allsky.train.engine import Engine
from allsky.train.events import Measured, Pictured, Reporter, Saving
from allsky.train.saving import Saver
from allsky.train.settings import TrainSettings

KEPT_EXAMPLES = 2


@dataclass
class _Interval:
    """The steps since the last report. Their figures stay on the device until the next."""

    started_s: float = field(default_factory=time.perf_counter)
    waited_s: float = 0.0
    losses: list[Tensor] = field(default_factory=list)
    gradient_norms: list[Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class Loop:
    """All ranks run it in lockstep."""

    engine: Engine
    objective: Objective
    feed: Feed
    settings: TrainSettings
    steps: int
    micro_batch_size: int
    checkpoints: Checkpoints
    report: Reporter
    branch_points: Checkpoints | None = None
    flops_per_sample: float = 0
    earlier_seconds: float = 0
    """Of the steps before this loop's first."""

    def run(self, batches: Iterator[list[Batch]], first_step: int, last_step: int) -> None:
        """Train to `last_step`, or until asked to stop, and take a checkpoint there.

        `batches` begin at `first_step`.
        """
        if first_step == 0:
            self.validate(0)
        with Saver(self.engine, self.report) as saver:
            try:
                self._train(batches, range(first_step + 1, last_step + 1), saver)
            except Diverged as error:
                saver.wait()
                raise Diverged(error.what, self._way_out_of_divergence()) from None

    def _train(self, batches: Iterator[list[Batch]], steps: range, saver: Saver) -> None:
        world, settings = self.engine.world, self.settings
        cooldown_start = self.engine.optimizer.settings.cooldown_start(self.steps)
        interval, train_seconds, saved_s = _Interval(), self.earlier_seconds, time.monotonic()
        for done in steps:
            world.pulse.beat(f"waiting for the data of step {done}")
            asked_s = time.perf_counter()
            step_batches = next(batches)
            if done == steps.start:  # starting the readers is not a lack of throughput
                interval = _Interval()
            else:
                interval.waited_s += time.perf_counter() - asked_s
            loss, gradient_norm = self.step(step_batches, done - 1)
            interval.losses.append(loss)
            interval.gradient_norms.append(gradient_norm)
            saver.poll()

            stopping, overdue = world.any(
                world.pulse.stop_asked,
                time.monotonic() - saved_s > 60 * settings.checkpoint_minutes,
            )
            scheduled = done % settings.checkpoint_every == 0 or done == steps[-1]
            saving = scheduled or stopping or overdue
            branches = self.branch_points if done == cooldown_start else None
            validating = scheduled or done % settings.validate_every == 0
            if validating or saving or branches or done % settings.log_every == 0:
                train_seconds = self._report_interval(interval, done, train_seconds)
                val_loss = self.validate(done) if validating else None
                if branches:
                    saver.begin(branches, done, None, train_seconds)
                if saving:
                    self.report(Saving(done))
                    saver.begin(self.checkpoints, done, val_loss, train_seconds)
                    saved_s = time.monotonic()
                interval = _Interval()
            if stopping:
                return

    def step(self, batches: list[Batch], step: int) -> tuple[Tensor, Tensor]:
        """One update. Returns this rank's part of the loss, and the gradient's norm."""
        micro_batches = list(self._micro_batches(batches))
        # The count is needed before the first backward pass. Decoded micro-batches are large, so
        # all but the first few are decoded again when their turn comes.
        kept = [self._example(batch, training=True) for batch in micro_batches[:KEPT_EXAMPLES]]
        counts = [example.count for example in kept]
        counts += [self._example(b, training=True).count for b in micro_batches[KEPT_EXAMPLES:]]
        pulse = self.engine.world.pulse
        pulse.beat(f"beginning step {step + 1}")
        count = self.engine.world.sum(torch.stack(counts).sum()).clamp(min=1)
        parts = []
        for batch in micro_batches:
            example = kept.pop(0) if kept else self._example(batch, training=True)
            pulse.beat(f"in the forward pass of step {step + 1}")
            loss = self.engine.call(self.objective.loss_sum, example) / count
            pulse.beat(f"in the backward pass of step {step + 1}")
            self.engine.backward(loss, last=batch is micro_batches[-1])
            parts.append(loss.detach())
        return torch.stack(parts).sum(), self.engine.step(step, self._rate(step))

    @torch.no_grad()
    def validate(self, done: int) -> float:
        """Report and return the loss on fixed samples and masks, with no augmentation."""
        world = self.engine.world
        batches = self.feed.validation(self.settings.val_samples, world.rank, world.size)
        sums: dict[str, Tensor] = {}
        pictures = []
        self.engine.module.eval()
        # Validation's shapes are not worth compiling for.
        with torch.compiler.set_stance("force_eager"):
            for batch in self._micro_batches(batches):
                world.pulse.beat(f"validating step {done}")
                example = self._example(batch, training=False)
                if example.task not in sums:
                    pictures.append(self.engine.call(self.objective.picture, example))
                loss_sum = self.engine.call(self.objective.loss_sum, example)
                sums[example.task] = sums.get(example.task, 0) + torch.stack(
                    [loss_sum, example.count]
                )
        self.engine.module.train()

        by_task = world.sum(torch.stack(list(sums.values()))).tolist()
        losses = {f"val_loss/{t}": s / max(n, 1) for t, (s, n) in zip(sums, by_task, strict=True)}
        val_loss = sum(s for s, _ in by_task) / max(sum(n for _, n in by_task), 1)
        _require_finite(val_loss, "validation loss", done)
        self.report(Measured({done: {"val_loss": val_loss} | (losses if len(sums) > 1 else {})}))
        strips = [strip for picture in pictures for strip in picture.strips]
        self.report(Pictured(done, Picture(pictures[0].name, strips)))
        return val_loss

    def _rate(self, step: int) -> float:
        return self.engine.optimizer.settings.rate_at(step, self.steps)

    def _micro_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            for start in range(0, len(batch["key"]), self.micro_batch_size):
                yield select(batch, slice(start, start + self.micro_batch_size))

    def _example(self, batch: Batch, *, training: bool) -> Example:
        return self.objective.example(batch, self.engine.world.device, training=training)

    def _report_interval(self, interval: _Interval, done: int, earlier_seconds: float) -> float:
        """Returns the seconds that all steps so far have taken."""
        world, batch_size = self.engine.world, self.settings.batch_size
        waited_s = torch.tensor([interval.waited_s / world.size], device=world.device)
        *losses, mean_wait_s = world.sum(
            torch.cat([torch.stack(interval.losses), waited_s])
        ).tolist()
        norms = torch.stack(interval.gradient_norms).tolist()
        elapsed_s = time.perf_counter() - interval.started_s

        by_step = {}
        for step, loss, norm in zip(
            range(done - len(losses) + 1, done + 1), losses, norms, strict=True
        ):
            _require_finite(loss, "loss", step)
            by_step[step] = {"loss": loss, "learning_rate": self._rate(step - 1)}
            # In float16 an overflow only skips the step, and halves the loss scale.
            if math.isfinite(norm) or not self.engine.optimizer.scale_loss:
                _require_finite(norm, "gradient", step)
                by_step[step]["grad_norm"] = norm
        by_step[done] |= {
            "samples": done * batch_size,
            "flops": done * batch_size * self.flops_per_sample,
            "train_seconds": earlier_seconds + elapsed_s,
            "samples_per_s": len(losses) * batch_size / elapsed_s,
            "data_wait_share": mean_wait_s / elapsed_s,
        }
        self.report(Measured(by_step))
        return earlier_seconds + elapsed_s

    def _way_out_of_divergence(self) -> str:
        if not (latest := self.checkpoints.latest()):
            return (
                "No checkpoint was due. Start a run under a new name, with a lower optimizer.rate "
                "or a longer warm-up."
            )
        return (
            f"The last good checkpoint is {latest.folder}. Give it as run.fork_from under a new "
            "run.name, with a lower optimizer.rate or with train.skip_steps."
        )


def _require_finite(value: float, what: str, step: int) -> None:
    if not math.isfinite(value):
        raise Diverged(f"The {what} is not finite ({value}) at step {step}")
