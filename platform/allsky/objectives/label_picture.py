"""Truth, prediction and difference, with a column for each chip."""

from typing import Any

import numpy as np
from torch import Tensor

from allsky.channels import nearest
from allsky.models.card import ModelCard
from allsky.pictures import Picture, Strip
from allsky.store.packing import CHIP_PX
from allsky.store.record import BIN_KM

PICTURED_CHIPS = 4
_PICTURED_UM = (11.0, 3.9)


def label_picture(
    card: ModelCard, chips: Tensor, truth: Tensor, predicted: Tensor, track: Tensor | None
) -> Picture:
    """`predicted` is what `LabelModel.predict` gives. A track is drawn as missing pixels."""
    labels = card.labels
    assert labels
    chips, truth, predicted = (each[:PICTURED_CHIPS] for each in (chips, truth, predicted))
    place = next((at for um in _PICTURED_UM if (at := nearest(card.bands, um)) is not None), 0)
    band, true = chips[:, place].cpu().numpy().copy(), truth.cpu().numpy()
    told = (predicted.argmax(1).float() if labels.classes else predicted[:, 0]).cpu().numpy()
    if track is not None:
        pixels = (
            track[:PICTURED_CHIPS].nan_to_num().round().clamp(0, CHIP_PX - 1).long().cpu().numpy()
        )
        band[np.arange(len(band))[:, None], pixels[..., 0], pixels[..., 1]] = np.nan

    def strip(role: str, images: np.ndarray, name: str = labels.name, **scale: Any) -> Strip:
        if labels.extent == "curtain":
            images = images.swapaxes(1, 2)[:, ::-1]
            scale["top_km"] = labels.heights_km[-1] + BIN_KM / 2
        shown = images[:, None, None] if labels.extent == "chip" else images
        return Strip(name, labels.unit, _captioned(role, shown), **scale)

    if len(labels.classes) == 2:
        scale: dict[str, Any] = {"classes": labels.classes}
        difference = strip("difference", told - true + 1, classes=("missed", "right", "false"))
    elif labels.classes:
        scale = {"classes": labels.classes}
        difference = strip("difference", np.sign(abs(told - true)), classes=("right", "wrong"))
    else:
        values = np.concatenate([true[np.isfinite(true)], told.ravel()])
        scale = {"limits": tuple(np.percentile(values, [0.5, 99.5]).tolist())}
        difference = strip("difference", told - true, difference=True)
    given = Strip(card.channels[place], card.units[place], _captioned("input", band))
    return Picture(
        "labels",
        [given, strip("truth", true, **scale), strip("prediction", told, **scale), difference],
    )


def _captioned(role: str, images: np.ndarray) -> dict[str, np.ndarray]:
    return {f"{role} {number}": image for number, image in enumerate(images, start=1)}
