"""From an encoder's features to labels. Each head gives (B, outputs, …), shaped as its labels."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allsky.models.pyramid import Pyramid, start_at_zero
from allsky.models.swin import PATCH_PX
from allsky.store.packing import CHIP_PX

_PAPER_MULTIPLIERS = (32, 8, 4, 2, 1)
_PIXEL_WIDTH = 16
_TRACK_KERNEL = 5


class PaperHead(nn.Module):
    """Five transposed convolutions, resized to the labels' shape. It never sees the track."""

    def __init__(self, inputs: int, width: int, outputs: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape, self.decoder = shape, nn.Sequential()
        for wide in (width * multiplier for multiplier in _PAPER_MULTIPLIERS):
            self.decoder.extend([nn.ConvTranspose2d(inputs, wide, 3, 2, 1, 1), nn.ReLU()])
            inputs = wide
        self.final_layer = nn.Conv2d(width, outputs, 3, padding=1)

    def forward(self, stages: list[Tensor], pixels: Tensor, track: Tensor | None) -> Tensor:
        grid = stages[-1].transpose(1, 2).unflatten(2, (round(stages[-1].shape[1] ** 0.5), -1))
        image = self.final_layer(self.decoder(grid)).float()
        return (
            F.interpolate(image, self.shape, mode="bilinear") if self.shape else image.mean((2, 3))
        )


class PixelHead(Pyramid):
    """A smooth field from the features, and detail from them and from each pixel's own bands."""

    def __init__(self, encoder_width: int, channels: int, outputs: int) -> None:
        super().__init__(encoder_width)
        self.smooth = nn.Linear(self.width, outputs)
        self.context = nn.Linear(self.width, _PIXEL_WIDTH * PATCH_PX**2)
        self.own = nn.Conv2d(channels, _PIXEL_WIDTH, 1)
        self.sharp = nn.Conv2d(_PIXEL_WIDTH, outputs, 1)
        start_at_zero(self.smooth, self.sharp)

    def forward(self, stages: list[Tensor], pixels: Tensor, track: Tensor | None) -> Tensor:
        x = self.features(stages)
        smooth = self.smooth(x).permute(0, 3, 1, 2).contiguous()
        context = F.pixel_shuffle(self.context(x).permute(0, 3, 1, 2), PATCH_PX)
        sharp = self.sharp(F.gelu(context + self.own(pixels)))
        return F.interpolate(smooth, scale_factor=PATCH_PX, mode="bilinear") + sharp


class ChipHead(Pyramid):
    """The features' mean over the chip."""

    def __init__(self, encoder_width: int, outputs: int) -> None:
        super().__init__(encoder_width)
        self.readout = nn.Sequential(
            nn.Linear(self.width, self.width), nn.GELU(), nn.Linear(self.width, outputs)
        )
        start_at_zero(self.readout[-1])

    def forward(self, stages: list[Tensor], pixels: Tensor, track: Tensor | None) -> Tensor:
        return self.readout(self.features(stages).mean((1, 2)))


class TrackHead(Pyramid):
    """Each profile from the features and pixels under it, and under its neighbours."""

    def __init__(self, encoder_width: int, channels: int, outputs: int, bins: int) -> None:
        super().__init__(encoder_width)
        self.bins, wide = bins, 2 * self.width
        self.along = nn.Sequential(
            nn.Conv1d(self.width + channels, wide, _TRACK_KERNEL, padding="same"),
            nn.GELU(),
            nn.Conv1d(wide, wide, _TRACK_KERNEL, padding="same"),
            nn.GELU(),
            nn.Conv1d(wide, outputs * bins, 1),
        )
        start_at_zero(self.along[-1])

    def forward(self, stages: list[Tensor], pixels: Tensor, track: Tensor) -> Tensor:
        places = ((track.flip(-1) + 0.5) * (2 / CHIP_PX) - 1)[:, None]
        under = [
            F.grid_sample(grid.float(), places, "bilinear", "border", align_corners=False)[:, :, 0]
            for grid in (self.features(stages).permute(0, 3, 1, 2), pixels)
        ]
        return self.along(torch.cat(under, dim=1)).unflatten(1, (-1, self.bins)).mT
