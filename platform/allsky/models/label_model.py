"""An encoder and a head that tell a chip's labels, with physical units in and out."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allsky.errors import UserError
from allsky.models.card import ModelCard
from allsky.models.chip_model import ChipInput
from allsky.models.label_heads import ChipHead, PaperHead, PixelHead, TrackHead
from allsky.models.nasa_calibration import NasaCloudCalibration
from allsky.models.sizes import FcnSize, TunedSize
from allsky.models.swin import SwinEncoder
from allsky.models.tuning import restrict_training
from allsky.store.packing import CHIP_PX
from allsky.store.record import CURTAIN_PROFILES, Labels


def label_shape(labels: Labels) -> tuple[int, ...]:
    """Of one chip's labels."""
    curtain = (CURTAIN_PROFILES, len(labels.heights_km))
    return {"pixel": (CHIP_PX, CHIP_PX), "chip": (), "curtain": curtain}[labels.extent]


class FcnEncoder(nn.Module):
    """The paper's baseline: five convolutions, of which the last four halve the grid."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.out_width = 16 * width
        self.layers = nn.Sequential(nn.Conv2d(channels, width, 3, padding=1))
        for level in range(4):
            self.layers.extend([nn.ReLU(), nn.Conv2d(width << level, 2 * width << level, 3, 2, 1)])

    def by_band(self) -> dict[str, Tensor]:
        return {"encoder.layers.0.weight": self.get_parameter("layers.0.weight").transpose(0, 1)}

    def forward(self, x: Tensor, mask: None = None, draws: None = None) -> list[Tensor]:
        return [self.layers(x).flatten(2).transpose(1, 2)]


class LabelModel(ChipInput):
    encoder: SwinEncoder | FcnEncoder

    def __init__(self, card: ModelCard) -> None:
        super().__init__(card)
        size, channels = card.architecture, len(card.channels)
        assert isinstance(size, TunedSize | FcnSize) and card.labels
        self.labels = card.labels
        self.recalibrate = NasaCloudCalibration(card.bands) if card.nasa_calibration else None
        if isinstance(size, FcnSize):
            self.encoder = FcnEncoder(channels, size.width)
        else:
            self.encoder = SwinEncoder(size, channels)
            del self.encoder.mask_token
            if size.decoder == "paper":  # which reads the features before the final norm
                self.encoder.norm = nn.Identity()
            restrict_training(self.encoder, size)
        self.head = self._new_head(size, channels)

    def _new_head(self, size: TunedSize | FcnSize, channels: int) -> nn.Module:
        # Two classes share one logit, as in the paper.
        outputs = len(self.labels.classes) if len(self.labels.classes) > 2 else 1
        if size.decoder == "paper":
            shape = label_shape(self.labels)
            return PaperHead(self.encoder.out_width, size.decoder_width, outputs, shape)
        if self.labels.extent == "curtain":
            return TrackHead(size.width, channels, outputs, len(self.labels.heights_km))
        if self.labels.extent == "pixel":
            return PixelHead(size.width, channels, outputs)
        return ChipHead(size.width, outputs)

    def by_band(self) -> dict[str, Tensor]:
        """Views, with the band first, of the encoder's parameters that depend on the bands."""
        return self.encoder.by_band()

    def predict(self, x: Tensor, track: Tensor | None = None) -> Tensor:
        """Class probabilities on the second axis, or values in the labels' unit on an axis of one.

        x: (B, channels, 128, 128).
        track: (B, 91, 2), each profile's (y, x) in pixels, where 0 is the first pixel's middle.
        The result is (B, K, 128, 128), (B, K) or, for curtains, (B, K, 91, 40).
        """
        outputs = self(x, track)
        if self.labels.classes:
            return outputs.softmax(dim=1)
        assert self.card.label_fit
        return outputs * self.card.label_fit.scale + self.card.label_fit.offset

    def forward(
        self, x: Tensor, track: Tensor | None = None, draws: Tensor | None = None
    ) -> Tensor:
        """Logits, or standardised values. `draws` decide drop path."""
        pixels = self._scaled(self.recalibrate(self._checked(x)) if self.recalibrate else x)
        track = self._track_for(x, track) if self.card.sees_track else None
        outputs = self.head(self.encoder(pixels, None, draws), pixels, track).float()
        if len(self.labels.classes) == 2:
            return F.pad(outputs.movedim(1, -1), (1, 0)).movedim(-1, 1)
        return outputs

    def _track_for(self, x: Tensor, track: Tensor | None) -> Tensor:
        if track is None or tuple(track.shape) != (len(x), CURTAIN_PROFILES, 2):
            raise UserError(
                f"This model needs `track`, of shape ({len(x)}, {CURTAIN_PROFILES}, 2): the row "
                "and the column of each profile in its chip."
            )
        return torch.as_tensor(track, dtype=torch.float32, device=self.scale.device)
