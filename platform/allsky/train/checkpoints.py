"""Finding and reading checkpoints, which load on any worker count, ZeRO stage and engine.

Each rank has written the pieces that it held to a shard of its own, as flat tensors named
`<slot>/<parameter>/<first element>`. Loading reads whichever ranges the new layout needs. A folder
is a checkpoint once it has a manifest, which is written last.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from allsky.config import Settings, parse_versioned
from allsky.errors import UserError
from allsky.files import copy_file, remove, write_text
from allsky.train.events import Noted, Reporter
from allsky.train.optimizer import Optimizer
from allsky.train.shards import Stretch, fault_in, read_stretches, stretches_in
from allsky.train.world import World

MANIFEST_FILE = "checkpoint.json"
WEIGHT = "weight"
_FOLDERS = "step-" + "[0-9]" * 10
_STRETCHES_AT_ONCE = 32


class Manifest(Settings):
    format_version: int = 2
    step: int
    val_loss: float | None
    """None unless the step was one to validate."""
    loss_scale: float
    shards: tuple[str, ...]
    train_seconds: float = 0


class Checkpoint:
    """A checkpoint that is open for reading."""

    def __init__(self, folder: Path) -> None:
        self.folder, file = folder, folder / MANIFEST_FILE
        self.manifest = parse_versioned(Manifest, file.read_bytes(), file)

    def weights(self, model: nn.Module) -> dict[str, Tensor]:
        """Whole weights, on the CPU, for a model that may be on the meta device."""
        weights = {name: torch.empty(p.shape) for name, p in model.named_parameters()}
        self._fill((out.view(-1), f"{WEIGHT}/{name}", 0) for name, out in weights.items())
        return weights

    def restore(self, optimizer: Optimizer) -> None:
        """Fill in this rank's pieces of the optimiser's state."""
        self._fill(
            (view, f"{slot}/{piece.name}", piece.start)
            for piece in optimizer.pieces
            for slot, view in optimizer.slots(piece).items()
        )
        if optimizer.scale_loss:
            optimizer.loss_scale.fill_(self.manifest.loss_scale)

    def copy_to(self, folder: Path) -> None:
        for name in (*self.manifest.shards, MANIFEST_FILE):
            copy_file(self.folder / name, folder / name)

    @cached_property
    def _stretches(self) -> dict[str, list[Stretch]]:
        by_tensor = defaultdict(list)
        for name in self.manifest.shards:
            for stretch in stretches_in(self.folder / name):
                by_tensor[stretch.tensor].append(stretch)
        return by_tensor

    def _fill(self, wanted: Iterable[tuple[Tensor, str, int]]) -> None:
        """Each is a flat view, its tensor's name, and the element at which it begins."""
        parts = []
        for out, tensor, start in wanted:
            held = [each.within(start, start + len(out)) for each in self._stretches[tensor]]
            if sum(each.count for each in held) != len(out):
                raise UserError(f"The checkpoint {self.folder} lacks all or part of {tensor}.")
            parts += [(out[s.start - start :][: s.count], s) for s in held if s.count]
        for first in range(0, len(parts), _STRETCHES_AT_ONCE):
            views, stretches = zip(*parts[first : first + _STRETCHES_AT_ONCE], strict=True)
            for view, values in zip(views, read_stretches(stretches), strict=True):
                view.copy_(torch.from_numpy(values))


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints of one run, in a place that all of its workers see."""

    folder: Path
    keep: int

    def at(self, step: int) -> Path:
        return self.folder / f"step-{step:010d}"

    def steps(self, up_to_step: float = math.inf) -> list[int]:
        files = self.folder.glob(f"{_FOLDERS}/{MANIFEST_FILE}")
        return sorted(step for file in files if (step := _step_of(file.parent)) <= up_to_step)

    def latest(self) -> Checkpoint | None:
        return Checkpoint(self.at(steps[-1])) if (steps := self.steps()) else None

    def latest_sound(
        self, world: World, report: Reporter, up_to_step: float = math.inf
    ) -> Checkpoint | None:
        """The latest that is not damaged. All ranks must call together, and share the checking."""
        damaged: dict[Path, str] = {}
        for step in reversed(world.gather(self.steps(up_to_step))[0]):
            faults = world.gather(fault_of(folder := self.at(step), world.rank, world.size))
            if fault := next(filter(None, faults), None):
                damaged[folder] = f"The checkpoint {folder} is damaged: {fault}."
                continue
            for bad, reason in damaged.items() if world.rank == 0 else ():
                report(Noted(f"{reason} Going back to the one of step {step}."))
                # Otherwise it would count among those kept, in place of a sound one.
                copy_file(bad / MANIFEST_FILE, bad / "damaged.json")
                remove(bad / MANIFEST_FILE)
            return Checkpoint(folder)
        if damaged:
            raise UserError(
                f"{' '.join(damaged.values())} There is none before. Restore one from a copy, or "
                f"remove {self.folder} to train from the start."
            )
        return None

    def commit(self, manifest: Manifest) -> None:
        """Make a checkpoint of the shards that have been written, and drop the oldest."""
        write_text(self.at(manifest.step) / MANIFEST_FILE, manifest.model_dump_json(indent=2))
        kept = self.steps(manifest.step)[-self.keep :]
        for folder in list(self.folder.glob(_FOLDERS)):
            if _step_of(folder) < manifest.step and _step_of(folder) not in kept:
                remove(folder / MANIFEST_FILE)  # first, so that a crash leaves no half checkpoint
                remove(folder)


def _step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def fault_of(folder: Path, part: int = 0, parts: int = 1) -> str | None:
    """What is wrong with a checkpoint, looking at one of so many parts of its shards."""
    try:
        json.loads((folder / MANIFEST_FILE).read_bytes())
    except ValueError:
        return f"{MANIFEST_FILE} is cut short or altered"
    names = Checkpoint(folder).manifest.shards[part::parts]
    return next(filter(None, (fault_in(folder / name) for name in names)), None)
