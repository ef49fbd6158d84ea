"""Learning a store's labels: cross-entropy for classes, and squared error for values."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from allsky.models.card import ModelCard
from allsky.models.label_model import LabelModel
from allsky.objectives.augment import decode, drop_path_draws, flip_and_turn
from allsky.objectives.base import Objective, to_device
from allsky.objectives.label_picture import PICTURED_CHIPS, label_picture
from allsky.objectives.settings import LabelSettings
from allsky.pictures import Picture
from allsky.schedule import Batch

# A class of a few stray pixels would otherwise take over the gradient.
_MOST_BALANCING_WEIGHT = 100


def decoded(batch: Batch, device: torch.device) -> tuple[Tensor, Tensor, Tensor | None]:
    """Chips, labels and any track. A pixel that has no band at all counts as unlabelled."""
    chips, labels = decode(batch["chips"], device), to_device(batch["labels"], device)
    if "track_y" in batch:
        return chips, labels, to_device(np.stack([batch["track_y"], batch["track_x"]], -1), device)
    if labels.ndim > 1:
        labels = labels.masked_fill(chips.isnan().all(dim=1), torch.nan)
    return chips, labels, None


def class_weights(settings: LabelSettings, card: ModelCard) -> np.ndarray:
    assert card.label_fit
    shares = np.mean(card.label_fit.climatology, axis=0)
    if settings.class_weights == "balanced":
        return 1 / np.maximum(len(shares) * shares, 1 / _MOST_BALANCING_WEIGHT)
    return np.array(settings.class_weights or np.ones(len(shares)))


@dataclass(frozen=True)
class LabelledChips:
    chips: Tensor
    labels: Tensor
    track: Tensor | None
    drop_path_draws: Tensor | None
    weights: Tensor
    """Per label: its class's weight, or 0 if it is missing or only pads."""
    count: Tensor
    task: str = "labels"


class Labelled(Objective):
    def __init__(self, settings: LabelSettings, card: ModelCard) -> None:
        assert card.labels and card.label_fit
        self.settings, self.card, self.labels, self.fit = (
            settings,
            card,
            card.labels,
            card.label_fit,
        )
        self._class_weights = class_weights(settings, card).astype(np.float32)

    def example(self, batch: Batch, device: torch.device, *, training: bool) -> LabelledChips:
        keys, (chips, labels, track) = batch["key"], decoded(batch, device)
        # Parallax has a direction, which a curtain's model must learn.
        if training and self.settings.turns and self.labels.extent != "curtain":
            chips = flip_and_turn(chips, keys)
            if self.labels.extent == "pixel":
                labels = flip_and_turn(labels[:, None], keys)[:, 0]
        real = to_device(batch["weight"], device).view(-1, *[1] * (labels.ndim - 1))
        weights = labels.isfinite() * real
        if self.labels.classes:
            weights = weights * to_device(self._class_weights, device)[labels.nan_to_num().long()]
        draws = drop_path_draws(self.card.architecture, keys, device) if training else None
        return LabelledChips(chips, labels, track, draws, weights, weights.sum())

    def loss_sum(self, model: LabelModel, example: LabelledChips) -> Tensor:
        outputs = model(example.chips, example.track, example.drop_path_draws)
        if self.labels.classes:
            losses = F.cross_entropy(outputs, example.labels.nan_to_num().long(), reduction="none")
        else:
            targets = (example.labels - self.fit.offset) / self.fit.scale
            losses = (outputs[:, 0] - targets.nan_to_num()).square()
        return (losses * example.weights).sum()

    def picture(self, model: LabelModel, example: LabelledChips) -> Picture:
        chips = example.chips[:PICTURED_CHIPS]
        track = None if example.track is None else example.track[:PICTURED_CHIPS]
        return label_picture(self.card, chips, example.labels, model.predict(chips, track), track)
