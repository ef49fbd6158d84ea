"""The model card: all that is needed to use a set of weights, and where they came from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from allsky import __version__
from allsky.channels import Channel, bands_of, match
from allsky.config import Settings, parse_versioned
from allsky.errors import UserError, unknown
from allsky.models.sizes import Architecture, TunedSize
from allsky.store.record import Footprint, Labels
from allsky.tasks import Task

CARD_FILE = "card.json"
Resampling = Literal["bicubic", "bilinear"]
ScalingMethod = Literal["standard", "min-max"]

# A band that is flat in the training data, as reflectance is at night, would otherwise be blown up
# into noise. As a share of the channel's usual range.
_LEAST_SPREAD = 0.05


class Scaling(Settings):
    """The network sees (value − offset) ÷ scale, per channel."""

    offset: tuple[float, ...]
    scale: tuple[float, ...]

    @classmethod
    def released(cls, bands: Sequence[Channel]) -> Self:
        """The scaling of NASA's weights, which is also the unit of every loss and score."""
        return cls(
            offset=tuple(band.low for band in bands),
            scale=tuple(band.high - band.low for band in bands),
        )

    @classmethod
    def fit(cls, bands: Sequence[Channel], values: np.ndarray, method: ScalingMethod) -> Self:
        """Fit to training `values`, shaped (channel, …), with NaN for missing pixels."""
        released = cls.released(bands)
        offsets, scales = list(released.offset), list(released.scale)
        for place, row in enumerate(bands):
            band = values[place][np.isfinite(values[place])].astype(np.float64)
            if not band.size or (method == "min-max" and row.reflective):
                continue
            standard = method == "standard"
            offset, spread = (band.mean(), band.std()) if standard else (band.min(), np.ptp(band))
            offsets[place], scales[place] = offset, max(spread, _LEAST_SPREAD * scales[place])
        return cls(offset=tuple(offsets), scale=tuple(scales))


class FramesCard(Settings):
    """What a model of frames was trained to do, and on what kind of frames."""

    tasks: tuple[Task, ...]
    unseen_tasks: tuple[Task, ...] = ()
    """Never trained on, but with prompts saved so that they can be tried."""
    cadence_s: int
    native_px: dict[str, int]
    """The size of each channel's frames in the training store."""
    resampling: Resampling
    thresholds: dict[str, tuple[float, ...]] = {}
    """The user's own, in place of a channel's usual ones."""

    def task(self, name: str) -> Task:
        known = {task.name: task for task in self.tasks + self.unseen_tasks}
        if name not in known:
            raise unknown("task", name, known)
        return known[name]


class LabelFit(Settings):
    """What was fitted to a model's own training labels: their scaling, and the baselines."""

    offset: float = 0.0
    scale: float = 1.0
    """The network gives (value − offset) ÷ scale."""
    climatology: tuple[tuple[float, ...], ...]
    """(height, class): each class's share, or the mean value. Only curtains have many heights."""
    linear: tuple[tuple[float, ...], ...] = ()
    """(class, channel and then 1): a linear or logistic regression on the scaled bands."""


class ModelCard(Settings):
    """Saved as JSON beside `model.safetensors`."""

    format_version: int = 3
    name: str
    architecture: Architecture
    channels: tuple[str, ...]
    declared_bands: tuple[Channel, ...] = ()
    """The rows of those chip channels that are not built in."""
    units: tuple[str, ...]
    scaling: Scaling
    nasa_calibration: bool = False
    """Whether bands are first recalibrated as for NASA's cloud model. `scaling` follows that."""
    frames: FramesCard | None = None
    labels: Labels | None = None
    label_fit: LabelFit | None = None
    solar_zenith: tuple[float, float] | None = None
    """In degrees, at the centres of the chips that it trained on, if that is known."""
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

    @property
    def bands(self) -> tuple[Channel, ...]:
        return bands_of(self.channels, self.declared_bands)

    @property
    def sees_track(self) -> bool:
        """Whether its curtains follow a given track, and not the one that it trained on."""
        pyramid = isinstance(self.architecture, TunedSize) and self.architecture.decoder != "paper"
        return pyramid and self.labels is not None and self.labels.extent == "curtain"

    def takes_bands_of(self, other: "ModelCard") -> bool:
        """Whether the two take the same bands, or their likes, in the same order."""
        return match(self.bands, other.bands) == tuple(range(len(other.bands)))

    def continues(self, parent: "ModelCard") -> bool:
        """Whether it tells the parent's labels in the parent's way, and so keeps its decoder."""

        def decoding(card: ModelCard) -> tuple[object, ...]:
            labels = card.labels and card.labels.model_dump(exclude={"product"})
            return labels, card.architecture.model_dump(include={"decoder", "decoder_width"})

        return decoding(self) == decoding(parent) and self.takes_bands_of(parent)


def read_card(folder: Path) -> ModelCard:
    """The card of a model folder."""
    if not (folder / CARD_FILE).is_file():
        raise UserError(
            f"{folder} is not a model: it has no {CARD_FILE}. Give a model folder, or a URI such "
            "as models:/NAME/latest. `allsky import-weights` makes a folder from NASA's files."
        )
    return parse_versioned(ModelCard, (folder / CARD_FILE).read_bytes(), folder / CARD_FILE)
