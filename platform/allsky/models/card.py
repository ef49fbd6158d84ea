"""The model card: all that is needed to use a set of weights, and where they came from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from allsky import __version__
from allsky.channels import channel
from allsky.config import Settings, parse_versioned
from allsky.errors import UserError
from allsky.models.sizes import SwinSize
from allsky.store.record import Footprint

CARD_FILE = "card.json"
ScalingMethod = Literal["standard", "min-max"]

# A band that is flat in the training data, as reflectance is at night, would otherwise be blown up
# into noise. As a share of the channel's usual range.
_LEAST_SPREAD = 0.05


class Scaling(Settings):
    """The network sees (value − offset) ÷ scale, per channel."""

    offset: tuple[float, ...]
    scale: tuple[float, ...]

    @classmethod
    def released(cls, channels: Sequence[str]) -> Self:
        """The scaling of NASA's weights, which is also the unit of every loss and score."""
        rows = [channel(name) for name in channels]
        return cls(
            offset=tuple(row.low for row in rows), scale=tuple(row.high - row.low for row in rows)
        )

    @classmethod
    def fit(cls, channels: Sequence[str], values: np.ndarray, method: ScalingMethod) -> Self:
        """Fit to training `values`, shaped (channel, …), with NaN for missing pixels."""
        released = cls.released(channels)
        offsets, scales = list(released.offset), list(released.scale)
        for place, name in enumerate(channels):
            band = values[place][np.isfinite(values[place])].astype(np.float64)
            if not band.size or (method == "min-max" and channel(name).reflective):
                continue
            standard = method == "standard"
            offset, spread = (band.mean(), band.std()) if standard else (band.min(), np.ptp(band))
            offsets[place], scales[place] = offset, max(spread, _LEAST_SPREAD * scales[place])
        return cls(offset=tuple(offsets), scale=tuple(scales))


class ModelCard(Settings):
    """Saved as JSON beside `model.safetensors`."""

    format_version: int = 1
    name: str
    architecture: SwinSize
    channels: tuple[str, ...]
    units: tuple[str, ...]
    scaling: Scaling
    origin: str
    synthetic: bool = False
    """Whether it, or an ancestor, trained on synthetic data."""
    split_unverified: bool = False
    """Whether it, or an ancestor, trained on data of unknown time and place."""
    footprints: tuple[Footprint, ...] = ()
    """The times and places that it and its ancestors trained on."""
    data_fingerprint: str | None = None
    recipe: dict[str, Any] | None = None
    step: int | None = None
    val_loss: float | None = None
    code_version: str = __version__


def read_card(folder: Path) -> ModelCard:
    """The card of a model folder."""
    if not (folder / CARD_FILE).is_file():
        raise UserError(
            f"{folder} is not a model: it has no {CARD_FILE}. Give a model folder, or a URI such "
            "as models:/NAME/latest. `allsky import-weights` makes a folder from NASA's files."
        )
    return parse_versioned(ModelCard, (folder / CARD_FILE).read_bytes(), folder / CARD_FILE)
