"""Writing checkpoints while training goes on."""

import math
import secrets
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from safetensors import SafetensorError
from torch import Tensor

from allsky.buckets import in_bucket
from allsky.errors import UserError, is_full_disk
from allsky.train.checkpoints import MANIFEST_FILE, WEIGHT, Checkpoints, Manifest
from allsky.train.engine import Engine
from allsky.train.events import Checkpointed, Reporter
from allsky.train.shards import SUFFIX, write_shard

# After an error, the other ranks' shards may never come.
_PATIENCE_AFTER_ERROR_S = 10.0


class Saver:
    """Holds a step up only to copy this rank's pieces to the host. A thread writes them.

    Rank 0's thread commits the checkpoint once it sees every shard, so the threads need no
    collective, which could cross with the loop's.
    """

    def __init__(self, engine: Engine, report: Reporter) -> None:
        self.engine, self.world, self.report = engine, engine.world, report
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[int] | None = None
        self._give_up_s = math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        with self._thread:
            if error_type:
                self._give_up_s = time.monotonic() + _PATIENCE_AFTER_ERROR_S
            else:
                self.wait()

    def poll(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        """Report the checkpoint that was begun last, or raise what went wrong with it."""
        writing, self._writing = self._writing, None
        if writing:
            self.report(Checkpointed(writing.result()))

    def begin(
        self, checkpoints: Checkpoints, step: int, val_loss: float | None, train_seconds: float
    ) -> None:
        """All ranks must call together."""
        self.world.pulse.beat("writing a checkpoint")
        self.wait()
        # A branch point may have been left by another length of the run.
        if self.world.min((checkpoints.at(step) / MANIFEST_FILE).exists()):
            return
        # Tells these shards from any that an earlier attempt at this step left behind.
        attempt = f"{self.world.min(secrets.randbits(62)) % 16**8:08x}"
        writers = 1 if self.engine.replicated else self.world.size
        if self.world.rank >= writers:
            return
        optimizer = self.engine.optimizer
        tensors = {
            f"{slot}/{piece.name}/{piece.start}": view.to("cpu", copy=True)
            for piece in optimizer.pieces
            for slot, view in ({WEIGHT: piece.of(piece.holder)} | optimizer.slots(piece)).items()
            if piece.count
        }
        manifest = Manifest(
            step=step,
            val_loss=val_loss,
            loss_scale=float(optimizer.loss_scale),
            shards=(),
            train_seconds=train_seconds,
        )
        self._writing = self._thread.submit(
            self._write, checkpoints, manifest, tensors, attempt, writers
        )

    def _write(
        self,
        checkpoints: Checkpoints,
        manifest: Manifest,
        tensors: dict[str, Tensor],
        attempt: str,
        writers: int,
    ) -> int:
        folder = checkpoints.at(manifest.step)
        try:
            write_shard(folder, f"rank-{self.world.rank:05d}-{attempt}", tensors)
            tensors.clear()
            if self.world.rank == 0:
                shards = self._all_shards(folder, attempt, writers)
                checkpoints.commit(manifest.model_copy(update={"shards": shards}))
        except (OSError, SafetensorError) as error:
            if not is_full_disk(error):
                raise
            raise UserError(
                f"There is no room for the checkpoint {folder}. Earlier ones are whole. Free some "
                f"space, and run the same command again. ({error})"
            ) from None
        return manifest.step

    def _all_shards(self, folder: Path, attempt: str, writers: int) -> tuple[str, ...]:
        while len(found := sorted(folder.glob(f"rank-*-{attempt}-*{SUFFIX}"))) < writers:
            if time.monotonic() > self._give_up_s:
                raise TimeoutError(f"{folder} lacks shards")
            time.sleep(0.5 if in_bucket(folder) else 0.02)
        return tuple(file.name for file in found)
