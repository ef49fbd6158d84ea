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
from allsky.train.events import Checkpointed, Measured, Pictured, Reporter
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

    def run(self, batches: Iterator[list[Batch]], first_step: int, last_step: int) -> None:
        """Train to `last_step`, which is checkpointed. `batches` begin at `first_step`."""
        cooldown_start = self.engine.optimizer.settings.cooldown_start(self.steps)
        if first_step == 0:
            self.validate(0)
        interval = _Interval()
        for done in range(first_step + 1, last_step + 1):
            asked_s = time.perf_counter()
            step_batches = next(batches)
            if done == first_step + 1:  # starting the readers is not a lack of throughput
                interval = _Interval()
            else:
                interval.waited_s += time.perf_counter() - asked_s
            loss, gradient_norm = self.step(step_batches, done - 1)
            interval.losses.append(loss)
            interval.gradient_norms.append(gradient_norm)

            saving = done % self.settings.checkpoint_every == 0 or done == last_step
            branches = self.branch_points if done == cooldown_start else None
            validating = saving or done % self.settings.validate_every == 0
            if validating or branches or done % self.settings.log_every == 0:
                self._report_interval(interval, done)
                if validating:
                    val_loss = self.validate(done)
                if branches:
                    branches.save(self.engine, done, None)
                if saving:
                    self.checkpoints.save(self.engine, done, val_loss)
                    self.report(Checkpointed(done))
                interval = _Interval()

    def step(self, batches: list[Batch], step: int) -> tuple[Tensor, Tensor]:
        """One update. Returns this rank's part of the loss, and the gradient's norm."""
        micro_batches = list(self._micro_batches(batches))
        # The count is needed before the first backward pass. Decoded micro-batches are large, so
        # all but the first few are decoded again when their turn comes.
        kept = [self._example(batch, training=True) for batch in micro_batches[:KEPT_EXAMPLES]]
        counts = [example.count for example in kept]
        counts += [self._example(b, training=True).count for b in micro_batches[KEPT_EXAMPLES:]]
        count = self.engine.world.sum(torch.stack(counts).sum()).clamp(min=1)
        parts = []
        for batch in micro_batches:
            example = kept.pop(0) if kept else self._example(batch, training=True)
            loss = self.engine.call(self.objective.loss_sum, example) / count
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
        self._require_finite(val_loss, "validation loss", done)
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

    def _report_interval(self, interval: _Interval, done: int) -> None:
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
            self._require_finite(loss, "loss", step)
            by_step[step] = {"loss": loss, "learning_rate": self._rate(step - 1)}
            # In float16 an overflow only skips the step, and halves the loss scale.
            if math.isfinite(norm) or not self.engine.optimizer.scale_loss:
                self._require_finite(norm, "gradient", step)
                by_step[step]["grad_norm"] = norm
        by_step[done] |= {
            "samples": done * batch_size,
            "samples_per_s": len(losses) * batch_size / elapsed_s,
            "data_wait_share": mean_wait_s / elapsed_s,
        }
        self.report(Measured(by_step))

    def _require_finite(self, value: float, what: str, step: int) -> None:
        if math.isfinite(value):
            return
        latest = self.checkpoints.latest()
        kept = f"The last good checkpoint is {latest.folder}" if latest else "No checkpoint was due"
        raise Diverged(
            f"The {what} is not finite ({value}) at step {step}",
            f"{kept}. Start a run under a new name, with a lower optimizer.rate or a longer "
            "warm-up.",
        )
