"""The options of each objective. Nothing here needs PyTorch."""

from typing import Literal

from pydantic import Field

from allsky.config import Settings


class MaskedImageSettings(Settings):
    """Hide cells of a chip, and predict their pixels."""

    kind: Literal["masked-image"] = "masked-image"
    mask_ratio: float = Field(0.6, gt=0, le=0.99)
    """The share of the 256 cells that is hidden, rounded up."""
    smoothing: float = Field(0.005, ge=0, le=1)
    """L1's gradient is made continuous within this error, in scaled units. 0: the paper's loss."""
    min_crop_area: float = Field(0.67, gt=0, le=1)
    """Training chips are cropped to between this share of their area and all of it. 1: no crop."""
