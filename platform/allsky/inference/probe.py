"""A frozen encoder's worth on a task that it did not train on.

The task: tell each cell's 11 µm temperature, with every band from 8 µm on withheld.
"""

import torch
from torch import Tensor

from allsky.channels import nearest
from allsky.errors import UserError
from allsky.models.card import ModelCard
from allsky.models.chip_model import CELL_PX, SIDE
from allsky.models.kernels import fast_linear_layers
from allsky.models.svtoa import SatVision
from allsky.objectives.augment import decode
from allsky.store.feeds import ChipFeed, scoring_order
from allsky.store.record import Split

PROBE_CHIPS = 512

_TARGET_UM, _WITHHELD_FROM_UM = 11.0, 8.0
_RIDGES = tuple(10.0**power for power in range(-4, 3))
_FOLDS = 4


def probe_target(card: ModelCard) -> int:
    """The place of the band to tell."""
    bands, place = card.bands, nearest(card.bands, _TARGET_UM)
    if card.architecture.kind != "svtoa":
        raise UserError("The probe needs SatVision's encoder. Set study.probe=false.")
    if place is None or all(band.wavelength_um >= _WITHHELD_FROM_UM for band in bands):
        raise UserError(
            "The probe needs a band at 11 µm, and one under 8 µm. Set study.probe=false."
        )
    return place


@torch.no_grad()
def probe_rmse_kelvin(model: SatVision, feed: ChipFeed, split: Split = "val") -> float:
    """Of a ridge regression on the features, whose strength is chosen within the training chips."""
    (features, targets), scored = (_pairs(model, feed, name) for name in ("train", split))
    folds = torch.arange(len(features)) * _FOLDS // len(features)  # a chip's tokens lie together
    errors = sum(
        _squared_errors(
            features[folds != n], targets[folds != n], features[folds == n], targets[folds == n]
        )
        for n in range(_FOLDS)
    )
    return (
        _squared_errors(features, targets, *scored)[torch.as_tensor(errors).argmin()].sqrt().item()
    )


def _pairs(model: SatVision, feed: ChipFeed, split: Split) -> tuple[Tensor, Tensor]:
    """For each token whose cells all have a temperature: its features, and those temperatures."""
    bands, device = model.card.bands, model.scale.device
    withheld = [band.wavelength_um >= _WITHHELD_FROM_UM for band in bands]
    pairs = []
    for rows in scoring_order(feed.size(split), PROBE_CHIPS):
        chips = decode(feed.read(split, rows)["chips"], device)
        cells = chips[:, probe_target(model.card)].unflatten(2, (SIDE, SIDE, CELL_PX))
        cells = cells.unflatten(1, (SIDE, SIDE, CELL_PX)).nanmean((3, 6))
        chips[:, withheld] = torch.nan
        with fast_linear_layers(device):
            features = model.embed(chips).permute(0, 2, 3, 1).flatten(0, 2)
        pairs.append((features, cells.permute(0, 1, 3, 2, 4).reshape(len(features), -1)))
    features, targets = (torch.cat(side).cpu().double() for side in zip(*pairs, strict=True))
    known = targets.isfinite().all(dim=1)
    return features[known], targets[known]


def _squared_errors(x: Tensor, y: Tensor, new_x: Tensor, new_y: Tensor) -> Tensor:
    """The mean on new data, for each strength."""
    mean, spread = x.mean(0), x.std(0).clamp(min=1e-6)
    left, singular, right = torch.linalg.svd((x - mean) / spread, full_matrices=False)
    projected, fitted = (new_x - mean) / spread @ right.T, left.T @ (y - y.mean(0))
    gains = (singular / (singular**2 + ridge * len(x)) for ridge in _RIDGES)
    return torch.stack(
        [(projected * g @ fitted + y.mean(0) - new_y).square().mean() for g in gains]
    )
