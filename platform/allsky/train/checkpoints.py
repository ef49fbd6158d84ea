"""Checkpoints that load on any worker count, ZeRO stage and engine.

Each rank writes the pieces that it holds to a safetensors file of its own, as flat tensors named
`<slot>/<parameter>/<first element>`. Loading reads whichever ranges the new layout needs. A folder
gets its final name only when every file is in it.
"""

import math
import shutil
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from allsky.config import Settings, parse_versioned
from allsky.errors import UserError
from allsky.files import flush_to_disk, write_text
from allsky.train.engine import Engine
from allsky.train.optimizer import Optimizer

_MANIFEST_FILE = "checkpoint.json"
_WEIGHT = "weight"


class Manifest(Settings):
    format_version: int = 1
    step: int
    val_loss: float | None
    """None at a branch point."""
    loss_scale: float
    shards: tuple[str, ...]


class Checkpoint:
    """A checkpoint that is open for reading."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._ranges = defaultdict(list)
        file = folder / _MANIFEST_FILE
        try:
            self.manifest = parse_versioned(Manifest, file.read_bytes(), file)
            for name in self.manifest.shards:
                file = folder / name
                shard = safe_open(file, "pt")
                for key in shard.keys():  # noqa: SIM118 (it is no dict)
                    tensor, _, start = key.rpartition("/")
                    self._ranges[tensor].append((int(start), shard.get_slice(key)))
        except (OSError, SafetensorError):
            raise self._damaged(f"{file.name} is missing or cut short") from None

    def _damaged(self, reason: str) -> UserError:
        return UserError(
            f"The checkpoint {self.folder} is damaged: {reason}. Remove that folder to resume "
            "from the one before it."
        )

    def _read_into(self, out: Tensor, tensor: str, start: int) -> None:
        filled = 0
        for first, stored in self._ranges[tensor]:
            low, high = max(start, first), min(start + len(out), first + stored.get_shape()[0])
            if low < high:
                out[low - start : high - start] = stored[low - first : high - first]
                filled += high - low
        if filled != len(out):
            raise self._damaged(f"it lacks all or part of {tensor}")

    def weights(self, model: nn.Module) -> dict[str, Tensor]:
        """Whole weights, on the CPU, for a model that may be on the meta device."""
        weights = {name: torch.empty(p.shape) for name, p in model.named_parameters()}
        for name, tensor in weights.items():
            self._read_into(tensor.view(-1), f"{_WEIGHT}/{name}", 0)
        return weights

    def restore(self, optimizer: Optimizer) -> None:
        """Fill in this rank's pieces of the optimiser's state."""
        for piece in optimizer.pieces:
            for slot, view in optimizer.slots(piece).items():
                self._read_into(view, f"{slot}/{piece.name}", piece.start)
        if optimizer.scale_loss:
            optimizer.loss_scale.fill_(self.manifest.loss_scale)


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints of one run, in a folder that all of its workers see."""

    folder: Path
    keep: int

    def _saved(self) -> list[Path]:
        return sorted(self.folder.glob("step-*"))

    def latest(self, up_to_step: float = math.inf) -> Checkpoint | None:
        saved = [path for path in self._saved() if int(path.name.split("-")[1]) <= up_to_step]
        return Checkpoint(saved[-1]) if saved else None

    def save(self, engine: Engine, step: int, val_loss: float | None) -> None:
        """Write a checkpoint. All ranks must call together."""
        world, optimizer = engine.world, engine.optimizer
        final = self.folder / f"step-{step:010d}"
        if world.min(final.exists()):  # a branch point that another length of the run has left
            return
        draft = self.folder / "unfinished"
        if world.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
        world.barrier()

        writers = 1 if engine.replicated else world.size
        shards = tuple(f"rank-{rank:05d}.safetensors" for rank in range(writers))
        if world.rank < writers:
            tensors = {
                f"{slot}/{piece.name}/{piece.start}": view.cpu()
                for piece in optimizer.pieces
                for slot, view in (
                    {_WEIGHT: piece.of(piece.holder)} | optimizer.slots(piece)
                ).items()
                if piece.count
            }
            save_file(tensors, draft / shards[world.rank])
            flush_to_disk(draft / shards[world.rank])
        world.barrier()

        if world.rank == 0:
            loss_scale = float(optimizer.loss_scale)
            manifest = Manifest(step=step, val_loss=val_loss, loss_scale=loss_scale, shards=shards)
            write_text(draft / _MANIFEST_FILE, manifest.model_dump_json(indent=2))
            Checkpoint(draft)  # refuses one that lacks a shard
            draft.rename(final)
            for old in self._saved()[: -self.keep]:
                shutil.rmtree(old)
